"""A rank's dealings with the rest of its worker while that serves. A lone rank has only SIGTERM to hear."""

import signal
import time

from baton.distributed.rank_channel import Control, Drain, Finished, RankChannel, Stop
from baton.engine.lockstep import Proposal
from baton.engine.runner.step import Step
from baton.kv_transfer.rank_part import Done, Order

Work = Step | Proposal | Order | Done


class RankGroup:
    """After SIGTERM to any rank, the worker serves what it has until the deadline. Routers move whatever is left."""

    def __init__(self, channel: RankChannel[Work] | None, caches: int, drain_s: float) -> None:
        self.deadline: float | None = None
        self._channel = channel
        self._rank = channel.rank if channel else 0
        self.is_first = not self._rank
        self._drain_s = drain_s
        self._serving = set(range(caches))
        self._was_signalled = self._was_stopped = False

    @property
    def has_ended(self) -> bool:
        """A rank that has drained goes on, since the others need its experts."""
        return not self._serving if self.is_first else self._was_stopped

    def listen_for_sigterm(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.drain())

    def tell(self, message: Control | Work) -> None:
        if self._channel:
            self._channel.send(message)

    def receive(self, timeout_s: float = 0) -> list[Work]:
        if self._was_signalled and not self.deadline:
            self._begin_draining()
            self.tell(Drain())
        work = []
        for message in self._channel.receive(timeout_s) if self._channel else ():
            match message:
                case Drain():
                    self._begin_draining()
                case Finished(rank):
                    self._serving.discard(rank)
                case Stop():
                    self._was_stopped = True
                case _ if isinstance(message, Work):
                    work.append(message)
        return work

    def drain(self) -> None:
        self._was_signalled = True

    def finish(self) -> None:
        if self._rank in self._serving:
            self._serving.remove(self._rank)
            self.tell(Finished(self._rank))

    def _begin_draining(self) -> None:
        self.deadline = self.deadline or time.monotonic() + self._drain_s
