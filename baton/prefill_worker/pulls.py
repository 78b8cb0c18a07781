"""Fetches a conversation's state from the decode worker that holds it, to save computing it again."""

import logging

from baton import messages as m
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence, State
from baton.kv_transfer.peer_source import Delivered, Failed, Receiver
from baton.kv_transfer.reader import Reader

logger = logging.getLogger(__name__)


class Pulls:
    """Whatever goes wrong, the sequence is computed from what this worker has itself."""

    def __init__(self, scheduler: Scheduler, receiver: Receiver, reader: Reader) -> None:
        self._scheduler = scheduler
        self._receiver = receiver
        self._reader = reader
        self._pulls: dict[int, tuple[Sequence, int, str]] = {}  # by the sequence's key: it, the transfer and the peer
        self._endpoints: dict[str, m.Endpoint] = {}

    def plan(self, sequence: Sequence, pull: m.Pull, peer: str) -> None:
        """Call it before the sequence is scheduled."""
        sequence.bypass, sequence.handoff_at = m.Bypass(pull.limit), pull.position
        self._pulls[sequence.request] = sequence, pull.transfer, peer
        if self._endpoints.get(peer) != pull.endpoint:
            self._endpoints[peer] = pull.endpoint
            self._reader.add_peer(peer, pull.endpoint)

    def begin(self, sequence: Sequence) -> m.Borrow:
        _, transfer, peer = self._pulls[sequence.request]
        self._receiver.expect(transfer, sequence.request, peer, sequence.table, sequence.wanted)
        return m.Borrow(transfer, sequence.wanted)

    def give_up(self, key: int, reason: str = "") -> list[m.ToRouter]:
        if key not in self._pulls:
            return []
        sequence, transfer, _ = self._pulls[key]
        self.forget(key)
        if sequence.state is State.RECEIVING:
            self._scheduler.recompute(sequence)
        return [m.PullEnded(transfer, 0, reason)]

    def forget(self, key: int) -> None:
        if self._pulls.pop(key, None):
            self._receiver.cancel(key)

    def forget_peer(self, peer: str) -> None:
        if self._endpoints.pop(peer, None):
            self._reader.remove_peer(peer)

    def advance(self) -> list[m.ToRouter]:
        messages: list[m.ToRouter] = []
        for outcome in self._receiver.advance():
            match outcome:
                case Delivered(key, _, size):
                    sequence, transfer, _ = self._pulls.pop(key)
                    messages.append(m.PullEnded(transfer, size))
                    self._scheduler.finish_receiving(sequence, None)
                case Failed(key, reason):
                    logger.warning("a pull failed (%s); computing its prefix here", reason)
                    messages += self.give_up(key, reason)
                case m.Acknowledge():
                    messages.append(outcome)
        return messages
