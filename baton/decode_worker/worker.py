"""Generates. A prompt is either computed here, on the prefix cache, or received from a prefill worker."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from baton import messages as m
from baton.config.schema import Config
from baton.engine.plan import Event, Revoked, Sample, Sampled, Started
from baton.engine.sequence import Sequence, State
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.receiver import Delivered, Failed, Receiver
from baton.models.registry import LoadedModel
from baton.worker.base import Worker

logger = logging.getLogger(__name__)


class DecodeWorker(Worker):
    def __init__(
        self, identity: m.Identity, loaded: LoadedModel, config: Config, report: Callable[[str], None]
    ) -> None:
        super().__init__(identity, loaded, config, report)
        self._reader = Reader(self._agent, loaded.device)
        self._receiver = Receiver(self.cache, self.staging, self._reader, config.transfer.timeout_s)
        self._probes: dict[str, tuple[int, Future[float]]] = {}  # by peer: bytes read, and the seconds it took

    @property
    def busy(self) -> bool:
        return super().busy or self._receiver.busy

    def close(self) -> None:
        self._reader.close()

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Generate(request, job, local_limit):
                self._submit(request, job, local_limit)
            case m.Expect(request, transfer, peer) if sequence := self._receiving(request):
                self._receiver.expect(transfer, request, peer, sequence.holding, sequence.wanted)
            case m.Offer():
                self._receiver.offer(message)
            case m.RunLocally(request) if sequence := self._receiving(request):
                self._receiver.cancel(request)
                self.scheduler.recompute(sequence)
            case m.Cancel(request):
                self._cancel(request)
            case m.PeerJoined(peer, endpoint):
                self._add_peer(peer, endpoint)
            case m.PeerLeft(peer):
                self._remove_peer(peer)

    def _on_event(self, event: Event) -> None:
        match event:
            case Started(sequence):
                wanted = sequence.wanted if sequence.state is State.RECEIVING else None
                self._outbox.append(m.Admitted(sequence.request, sequence.holding.match.cached, wanted))
            case Revoked(sequence):
                self._receiver.cancel(sequence.request)
                self._outbox.append(m.HandoffFailed(sequence.request, "reservation_revoked"))
            case Sampled(sequence, sample, finish_reason):
                self._outbox.append(m.Token(sequence.request, sample.token, sample.logprobs, finish_reason))
                if finish_reason:
                    self._end(sequence.request)

    def _advance_transfers(self) -> bool:
        outcomes = self._receiver.advance()
        for outcome in outcomes:
            match outcome:
                case Delivered(request, first, size):
                    self._outbox.append(m.HandoffDone(request, size))
                    self.scheduler.finish_receiving(self._sequences[request], Sample(first.token, first.logprobs))
                case Failed(request, reason):
                    logger.warning("a hand-off failed (%s); computing its prompt here", reason)
                    self._outbox.append(m.HandoffFailed(request, reason))
                    self.scheduler.recompute(self._sequences[request])
                case m.Acknowledge():
                    self._outbox.append(outcome)
        return bool(outcomes)

    def _forget_requests(self) -> None:
        for request in list(self._sequences):
            self._cancel(request)
        for peer in list(self._probes):
            self._remove_peer(peer)

    def _cancel(self, request: int) -> None:
        self._receiver.cancel(request)
        self._end(request)

    def _receiving(self, request: int) -> Sequence | None:
        sequence = self._sequences.get(request)
        return sequence if sequence and sequence.state is State.RECEIVING else None

    def _add_peer(self, peer: str, endpoint: m.Endpoint) -> None:
        """Connect now, and time a read: UCX falls back to slow transports without a word."""
        self._reader.add_peer(peer, endpoint)
        size = min(endpoint.parcel_bytes, self.staging.slot_bytes)
        self._probes[peer] = size, self._reader.measure(peer, self.staging.probe_slot, size)

    def _remove_peer(self, peer: str) -> None:
        self._reader.remove_peer(peer)
        self._probes.pop(peer, None)

    def _transport(self) -> str:
        links = [
            f"{peer} " + ("unreachable" if read.exception() else f"{size / read.result() / 1e9:.1f} GB/s")
            for peer, (size, read) in self._probes.items()
            if read.done()
        ]
        return super()._transport() + (f" ({', '.join(links)})" if links else "")
