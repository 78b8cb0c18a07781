"""Computes prompts, and ships the state that a decode worker lacks while it does."""

from collections.abc import Callable

from baton import messages as m
from baton.config.schema import Config
from baton.engine.plan import Event, Paused, Sampled
from baton.engine.sequence import Sequence
from baton.kv_transfer.sender import Sender
from baton.models.registry import LoadedModel
from baton.worker.base import Worker


class PrefillWorker(Worker):
    """Its sequences are keyed by transfer id."""

    def __init__(
        self, identity: m.Identity, loaded: LoadedModel, config: Config, report: Callable[[str], None]
    ) -> None:
        super().__init__(identity, loaded, config, report)
        self._sender = Sender(self.cache, self.staging)

    @property
    def busy(self) -> bool:
        return super().busy or self._sender.busy

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Prefill(transfer, job, position, wanted, peer, parcel_bytes):
                self._sender.open(transfer, peer, position, wanted, parcel_bytes)
                sequence = self._submit(transfer, job)
                sequence.end = len(job.tokens) + 1
                sequence.pause_at = position if position < len(job.tokens) else None
                sequence.on_computed = self._collect
            case m.Acknowledge(transfer, part):
                self._sender.acknowledge(transfer, part)
            case m.CancelPrefill(transfer):
                self._cancel(transfer)

    def _collect(self, sequence: Sequence) -> None:
        self._sender.collect(sequence.request, sequence.holding, sequence.computed)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Sampled | Paused):
            transfer = event.sequence.request
            self._sender.finish(transfer, event.sample if isinstance(event, Sampled) else None)
            self._end(transfer)

    def _advance_transfers(self) -> bool:
        offers = self._sender.advance()
        self._outbox += offers
        return bool(offers)

    def _keys(self) -> set[int]:
        return self._sender.transfers  # which outlast their sequences

    def _cancel(self, key: int) -> None:
        self._end(key)
        self._sender.cancel(key)
