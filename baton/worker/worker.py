"""A worker: an engine, its sources and its sender, in one role. Messages go in, messages come out, nothing waits."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from baton import messages as m
from baton.config.schema import Config, Role
from baton.engine.engine import Engine
from baton.engine.scheduler.plan import Aborted, Matched, Prefilled, Restoring, Revoked, Sampled
from baton.engine.scheduler.sequence import Sequence, State
from baton.errors import ConfigError
from baton.kv_transfer.links import LinkMonitor
from baton.kv_transfer.peer_source import Delivered, PeerSource
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.staging import Staging
from baton.kv_transfer.transport import Transport
from baton.sampling import Sampling
from baton.worker.behaviour import Behaviours
from baton.worker.reports import Reports
from baton.worker.restores import Restores
from baton.worker.tiers import Stores, Tiers

logger = logging.getLogger(__name__)
# All loans share one peer's quota of staging. The rest is left for receiving, so two workers never wait on each other.
_BORROWERS = "borrowers"


class ServedModel(NamedTuple):
    fingerprint: dict[str, str]
    vocab_size: int
    compile_grammar: Callable[[Sampling], Future[Any]]


class Worker:
    def __init__(
        self,
        identity: m.Identity,
        behaviours: Behaviours,
        config: Config,
        model: ServedModel,
        engine: Engine,
        staging: Staging,
        transport: Transport,
        stores: Stores,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.identity, self.config, self.engine, self.staging = identity, config, engine, staging
        self.scheduler, self.cache = engine.scheduler, engine.scheduler.cache
        self.sender = Sender(self.cache, staging, clock)
        self.links = LinkMonitor(transport, staging, config.transfer, clock)
        self.outbox: list[m.ToRouter] = []
        self.tiers = Tiers(stores, self.cache, staging, clock)
        self.epoch = 0  # how many times its role has changed
        self.is_told_to_drain = False
        self._behaviours, self._behaviour = behaviours, behaviours[identity.role](self)
        self._model = model
        self._transport = transport
        self._source = PeerSource(self.cache, staging, transport, config.transfer.timeout_s, clock)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: set[Future[Any]] = set()
        self._reports = Reports(self.scheduler, engine.step_times, self.tiers)
        self.restores = Restores(engine, self.tiers.source, self._source, config.transfer.timeout_s, self._send, clock)
        self.scheduler.on_release = self.tiers.on_release

    @property
    def busy(self) -> bool:
        """Whether the device, a transfer or a thread is at work, so that `advance` will soon have something to do."""
        return self.engine.busy or self._source.busy or self.sender.busy or self.tiers.busy or bool(self._compiling)

    def introduction(self) -> list[m.ToRouter]:
        """What a router must be told when it connects."""
        return [self._registration(), self._reports.snapshot(), self._reports.status]

    def take_role(self, role: Role) -> None:
        """It keeps its weights, graphs and cache, and registers again. The routers then move its requests."""
        for key in {*self._sequences, *self.sender.transfers}:
            self._cancel(key)
        self.links.forget_speeds()
        self.identity, self._behaviour = replace(self.identity, role=role), self._behaviours[role](self)
        self.epoch += 1
        self.outbox.append(self._registration())
        logger.info("%s is now a %s worker", self.identity.id, role)

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Generate(key) | m.Prefill(key):
                self._reports.note_arrival(key)
                self._behaviour.accept(message)
            case m.Expect(key, transfer, peer) if (sequence := self._filling(key)) and sequence.fill:
                self._source.expect(transfer, key, peer, sequence.table, sequence.fill.wanted)
            case m.Offer():
                self._source.offer(message)
            case m.Compute(key) if sequence := self._filling(key):
                self._source.cancel(key)
                self.scheduler.recompute(sequence)
            case m.Lend(transfer, hashes, parcel_bytes):
                self.scheduler.release_ended()  # the blocks may be those of a stream that has just been taken away
                if self.config.transfer.staging_parcels > 1 and (blocks := self.cache.find(hashes)):
                    self.sender.ship(transfer, _BORROWERS, blocks, parcel_bytes)
                else:
                    self.outbox.append(m.NotLent(transfer))
            case m.NotLent(transfer):
                self.restores.withdraw_loan(transfer)
            case m.Acknowledge(transfer, part):
                self.sender.acknowledge(transfer, part)
            case m.Cancel(key):
                self._cancel(key)
            case m.PeerJoined(peer, endpoint, role):
                self.links.add(peer, endpoint, is_probed=role == "prefill")
            case m.PeerLeft(peer):
                self.links.remove(peer)
            case m.SendSnapshot():
                self.outbox.append(self._reports.snapshot(is_news=True))
            case m.ReportTier(store):
                self.tiers.report(store)
            case m.TakeRole(role, epoch) if epoch == self.epoch and not self.config.why_roles_are_fixed():
                self.take_role(role)
            case m.Drain():
                self.is_told_to_drain = True
            case m.Flush(order):
                self.tiers.flush(order)
            case m.Welcome(tag):
                self._reports.note_arrival(tag << m.ID_BITS)
            case m.RouterGone(tag):
                self._forget_router(tag)
            case m.Refuse(reason):
                raise ConfigError(f"the router refused this worker: {reason}")

    def advance(self) -> bool:
        """Do what can be done now. Returns whether there may be more."""
        if self._compiling:
            self._compiling = {grammar for grammar in self._compiling if not grammar.done()}
        if self._release_ended():  # so that routers hear of those blocks before a step that may hold the host
            return True
        self.tiers.advance()  # before a plan can evict what has just been released
        progressed = self.engine.advance()
        progressed |= self._digest_events()
        progressed |= self._advance_fills()
        progressed |= self._digest_events()
        self._behaviour.advance()
        offers = self.sender.advance()
        self.outbox += offers
        return progressed or bool(offers) or self._release_ended()

    def take_messages(self, working_bytes: int = 0, late_kernels: int = 0) -> list[m.ToRouter]:
        """Everything since the last call. It travels as one frame, so a request's end arrives with its cache events."""
        outbox, self.outbox = self.outbox, []
        return outbox + self._reports.news(dict(self.links.speeds), working_bytes, late_kernels)

    def close(self) -> None:
        self._transport.close()

    def add(self, sequence: Sequence) -> None:
        job = sequence.job
        if job.sampling.grammar:
            sequence.grammar = self._model.compile_grammar(job.sampling)
            self._compiling.add(sequence.grammar)
        last, hashes = next(reversed(self._sequences.values()), sequence), sequence.table.hashes
        is_same_prompt = last.job.tokens is job.tokens and last.job.images == job.images
        if last is not sequence and is_same_prompt and last.job.cache_salt == job.cache_salt:
            hashes.adopt(last.table.hashes.span(0, hashes.full_blocks))  # one hashing serves a request's choices
        self._sequences[sequence.key] = sequence
        self.scheduler.add(sequence)

    def end(self, key: int) -> None:
        if sequence := self._sequences.pop(key, None):
            self.scheduler.end(sequence)

    def _registration(self) -> m.Register:
        return m.Register(
            identity=self.identity,
            fingerprint=self._model.fingerprint,
            cache_spec=self.cache.spec,
            vocab_size=self._model.vocab_size,
            max_length=self.scheduler.max_length,
            max_running=self.scheduler.max_running,
            max_waiting=self.config.worker(self.identity.role).max_waiting,
            endpoint=self._transport.endpoint,
            step_tokens=self.scheduler.budget.step_tokens,
            epoch=self.epoch,
            why_role_is_fixed=self.config.why_roles_are_fixed(),
        )

    def _send(self, message: m.ToRouter) -> None:
        self.outbox.append(message)

    def _release_ended(self) -> bool:
        """Not while a parcel is about to be offered, since a decode worker waits for that."""
        return not self.sender.busy and self.scheduler.release_ended()

    def _digest_events(self) -> bool:
        events = self.scheduler.take_events()
        for event in events:
            key = event.sequence.key
            if key not in self._sequences:
                continue
            match event:
                case Sampled() | Prefilled():
                    self._behaviour.on_progress(event)
                case Matched(sequence, fill, lendable):
                    sequence.loan = None  # the router withdraws it
                    wanted, position = (fill.wanted, fill.position) if fill else (None, 0)
                    self.outbox.append(m.Admitted(key, sequence.table.match.cached, wanted, position, lendable))
                case Restoring():
                    self.restores.start(event)
                case Revoked(_, restore):
                    self._source.cancel(key)
                    self.tiers.source.cancel(key)
                    if not restore:
                        self.outbox.append(m.FillFailed(key, "reservation_revoked"))
                    elif restore.loan:
                        self.outbox.append(m.Restored(key, restore.start, restore.start, 0))
                case Aborted(_, reason):
                    self.outbox.append(m.GrammarFailed(key, reason))
                    self._cancel(key)
        return bool(events)

    def _advance_fills(self) -> bool:
        outcomes, loaded = self._source.advance(), self.tiers.source.advance()
        for outcome in outcomes:
            if isinstance(outcome, Delivered):
                self._on_delivered(self._sequences[outcome.key], outcome)
            elif isinstance(outcome, m.FillFailed):
                self._on_fill_failed(self._sequences[outcome.request], outcome)
            else:
                self.outbox.append(outcome)
        for key, is_verified in loaded:
            self.restores.finish(self._sequences[key], is_verified=is_verified)
        return bool(outcomes or loaded)

    def _on_delivered(self, sequence: Sequence, delivered: Delivered) -> None:
        if sequence.state is State.RESTORING:
            self.restores.finish(sequence, is_verified=True, borrowed_bytes=delivered.size)
        else:
            self.outbox.append(m.Filled(sequence.key, delivered.size))
            self.scheduler.finish_fill(sequence, delivered.first_token)

    def _on_fill_failed(self, sequence: Sequence, failure: m.FillFailed) -> None:
        logger.warning("a transfer failed (%s); its blocks will be computed", failure.reason)
        if sequence.state is State.RESTORING:
            self.restores.fail_loan(sequence)
        else:
            self.outbox.append(failure)
            self.scheduler.recompute(sequence)

    def _filling(self, key: int) -> Sequence | None:
        sequence = self._sequences.get(key)
        return sequence if sequence and sequence.state is State.FILLING else None

    def _cancel(self, key: int) -> None:
        self._source.cancel(key)
        self.tiers.source.cancel(key)
        self.sender.cancel(key)
        self.end(key)

    def _forget_router(self, tag: int) -> None:
        self._reports.forget_router(tag)
        if orphans := [key for key in {*self._sequences, *self.sender.transfers} if key >> m.ID_BITS == tag]:
            logger.warning("lost a router; dropping its %d requests", len(orphans))
        for key in orphans:
            self._cancel(key)
