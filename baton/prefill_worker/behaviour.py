"""Computes prompts, and ships the state that a decode worker lacks while it does."""

from baton import messages as m
from baton.config.schema import Config
from baton.engine.scheduler.plan import Event, Paused, Plan, Revoked, Sampled, Started
from baton.engine.scheduler.sequence import Sequence, State
from baton.prefill_worker.pulls import Pulls
from baton.worker.worker import Worker


class PrefillWorker(Worker):
    """Its sequences are keyed by transfer id."""

    def _set_up(self, config: Config) -> None:
        self._pulls = Pulls(self.scheduler, self._receiver, self._reader)
        self.engine.on_launch = self._collect_early

    def advance(self) -> bool:
        # Not behind a launch: the router stops counting on a prompt's blocks here once its hand-off is done.
        return self.scheduler.tidy_up() or super().advance()

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Prefill(transfer, job, position, wanted, peer, parcel_bytes, pull, yields):
                self._sender.open(transfer, peer, position, wanted, parcel_bytes)
                sequence = self._new_sequence(transfer, job)
                sequence.end, sequence.yields = len(job.tokens) + 1, yields
                sequence.pause_at = position if position < len(job.tokens) else None
                sequence.on_computed = self._collect
                if pull:
                    self._pulls.plan(sequence, pull, peer)
                self.scheduler.add(sequence)
            case m.Offer():
                self._receiver.offer(message)
            case m.RunLocally(transfer):
                self._pulls.give_up(transfer)
            case m.PeerLeft(peer):
                self._pulls.forget_peer(peer)
            case m.Acknowledge(transfer, part):
                self._sender.acknowledge(transfer, part)
            case m.CancelPrefill(transfer):
                self._cancel(transfer)

    def _collect(self, sequence: Sequence) -> None:
        self._sender.collect(sequence.request, sequence.table, sequence.computed)

    def _collect_early(self, plan: Plan) -> None:
        stops = ((chunk.sequence, chunk.start + len(chunk.tokens)) for chunk in plan.chunks)
        self._sender.collect_early(
            [
                (sequence.request, sequence.table, stop)
                for sequence, stop in stops
                if sequence.state is State.RUNNING and stop == (sequence.pause_at or len(sequence.tokens))
            ]
        )

    def _on_event(self, event: Event) -> None:
        key = event.sequence.request
        match event:
            case Started(sequence) if sequence.state is State.RECEIVING:
                self._outbox.append(self._pulls.begin(sequence))
            case Revoked():
                self._outbox += self._pulls.give_up(key, "reservation_revoked")
            case Sampled() | Paused():
                self._sender.finish(key, event.sample if isinstance(event, Sampled) else None)
                self._pulls.forget(key)
                self._end(key)

    def _advance_transfers(self) -> bool:
        news = self._pulls.advance() + self._sender.advance()
        self._outbox += news
        return bool(news)

    def _cancel(self, key: int) -> None:
        self._pulls.forget(key)
        self._end(key)
        self._sender.cancel(key)
