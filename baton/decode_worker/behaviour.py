"""Generates. A prompt is either computed here, on the prefix cache, or received from a prefill worker."""

import logging

from baton import messages as m
from baton.config.schema import Config
from baton.engine.scheduler.plan import Event, Revoked, Sampled, Started
from baton.engine.scheduler.sequence import Sequence, State
from baton.kv_transfer.links import LinkMonitor
from baton.kv_transfer.peer_source import Delivered, Failed
from baton.worker.worker import Worker

logger = logging.getLogger(__name__)
# All pulls share one peer's quota of staging. The rest is left for receiving, so two workers never wait on each other.
_BORROWERS = "borrowers"


class DecodeWorker(Worker):
    def _set_up(self, config: Config) -> None:
        self._links = LinkMonitor(self._reader, self.staging, config.transfer)
        self._replays_tails = config.model.replay_on_generation
        self._can_lend = config.transfer.staging_parcels > 1

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Generate(request, job, bypass, chunk_tokens):
                submitted = self._new_sequence(request, job)
                submitted.bypass, submitted.chunk_tokens = bypass, chunk_tokens
                if self._replays_tails:
                    submitted.handoff_at = submitted.replay_floor
                self.scheduler.add(submitted)
            case m.Expect(request, transfer, peer) if sequence := self._receiving(request):
                self._receiver.expect(transfer, request, peer, sequence.table, sequence.wanted)
            case m.Offer():
                self._receiver.offer(message)
            case m.RunLocally(request) if sequence := self._receiving(request):
                self._receiver.cancel(request)
                self.scheduler.recompute(sequence)
            case m.Lend(transfer) if not self._lend(message):
                self._outbox.append(m.PullEnded(transfer, 0, "not_lent"))
            case m.Acknowledge(transfer, part):
                self._sender.acknowledge(transfer, part)
            case m.Cancel(request):
                self._cancel(request)
            case m.PeerJoined(peer, endpoint):
                self._links.add(peer, endpoint)
            case m.PeerLeft(peer):
                self._links.remove(peer)

    def _on_event(self, event: Event) -> None:
        match event:
            case Started(sequence):
                wanted = sequence.wanted if sequence.state is State.RECEIVING else None
                cached = sequence.table.match.cached
                self._outbox.append(
                    m.Admitted(sequence.request, cached, wanted, sequence.handoff_at, sequence.lendable)
                )
            case Revoked(sequence):
                self._receiver.cancel(sequence.request)
                self._outbox.append(m.HandoffFailed(sequence.request, "reservation_revoked"))
            case Sampled(sequence, sample, finish_reason):
                scores, sequence.prompt_logprobs = sequence.prompt_logprobs, []
                self._outbox.append(m.Tokens(sequence.request, sample, finish_reason, scores))
                if finish_reason:
                    self._end(sequence.request)

    def _advance_transfers(self) -> bool:
        self._links.advance()
        outcomes = self._receiver.advance()
        for outcome in outcomes:
            match outcome:
                case Delivered(request, first, size):
                    self._outbox.append(m.HandoffDone(request, size))
                    self.scheduler.finish_receiving(self._sequences[request], first)
                case Failed(request, reason):
                    logger.warning("a hand-off failed (%s); computing its prompt here", reason)
                    self._outbox.append(m.HandoffFailed(request, reason))
                    self.scheduler.recompute(self._sequences[request])
                case m.Acknowledge():
                    self._outbox.append(outcome)
        offers = self._sender.advance()
        self._outbox += offers
        return bool(outcomes or offers)

    def _lend(self, order: m.Lend) -> bool:
        """History is pinned by the request's reservation, but a window may have been evicted since."""
        sequence = self._receiving(order.request)
        blocks = sequence and self._can_lend and self.cache.find(sequence.table.hashes, order.wanted)
        if blocks:
            self._sender.ship(order.transfer, _BORROWERS, blocks, order.parcel_bytes)
        return bool(blocks)

    def _cancel(self, key: int) -> None:
        self._receiver.cancel(key)
        self._sender.cancel(key)
        self._end(key)

    def _receiving(self, request: int) -> Sequence | None:
        sequence = self._sequences.get(request)
        return sequence if sequence and sequence.state is State.RECEIVING else None

    def _link_speeds(self) -> dict[str, float]:
        return dict(self._links.speeds)
