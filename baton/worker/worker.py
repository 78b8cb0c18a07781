"""A worker: an engine, its sources and its sender, in one role. Messages go in, messages come out, nothing waits."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from msgspec.structs import replace

from baton import messages as m
from baton.config.schema import Config
from baton.engine.engine import Engine
from baton.engine.scheduler.plan import Aborted, Matched, Prefilled, Revoked, Sampled
from baton.engine.scheduler.sequence import Sequence, State
from baton.errors import ConfigError
from baton.kv_transfer.links import LinkMonitor
from baton.kv_transfer.peer_source import Delivered, PeerSource
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.staging import Staging
from baton.kv_transfer.transport import Transport
from baton.worker.behaviour import Behaviour
from baton.worker.reports import Reports

logger = logging.getLogger(__name__)
# All loans share one peer's quota of staging. The rest is left for receiving, so two workers never wait on each other.
_BORROWERS = "borrowers"


class ServedModel(NamedTuple):
    fingerprint: dict[str, str]
    vocab_size: int
    compile_grammar: Callable[[str], Future[Any]]


class Worker:
    def __init__(
        self,
        identity: m.Identity,
        behaviour: type[Behaviour],
        config: Config,
        model: ServedModel,
        engine: Engine,
        staging: Staging,
        transport: Transport,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.identity, self.config, self.engine, self.staging = identity, config, engine, staging
        self.scheduler, self.cache = engine.scheduler, engine.scheduler.cache
        self.sender = Sender(self.cache, staging, clock)
        self.links = LinkMonitor(transport, staging, config.transfer, clock)
        self.outbox: list[m.ToRouter] = []
        self._behaviour = behaviour(self)
        self._model = model
        self._transport = transport
        self._source = PeerSource(self.cache, staging, transport, config.transfer.timeout_s, clock)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: set[Future[Any]] = set()
        self._reports = Reports(self.scheduler, engine.step_times)

    @property
    def busy(self) -> bool:
        """Whether the device, a transfer or a thread is at work, so that `advance` will soon have something to do."""
        return self.engine.busy or self._source.busy or self.sender.busy or bool(self._compiling)

    def introduction(self) -> list[m.ToRouter]:
        """What a router must be told when it connects."""
        registration = m.Register(
            identity=self.identity,
            fingerprint=self._model.fingerprint,
            cache_spec=self.cache.spec,
            vocab_size=self._model.vocab_size,
            max_length=self.scheduler.max_length,
            max_running=self.scheduler.max_running,
            max_waiting=self.config.worker(self.identity.role).max_waiting,
            endpoint=self._transport.endpoint,
            step_tokens=self.scheduler.budget.step_tokens,
        )
        return [registration, self._reports.snapshot(), self._reports.status]

    def take_role(self, behaviour: type[Behaviour]) -> None:
        """It keeps its weights, graphs and cache, and registers again. The routers then move its requests."""
        if self.config.model.replay_on_generation:
            raise ConfigError("with model.replay_on_generation the roles load different weights, so neither can change")
        for key in {*self._sequences, *self.sender.transfers}:
            self._cancel(key)
        self.links.clear()
        self.identity, self._behaviour = replace(self.identity, role=behaviour.role), behaviour(self)
        self.outbox += self.introduction()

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
                if self.config.transfer.staging_parcels > 1 and (blocks := self.cache.find(hashes)):
                    self.sender.ship(transfer, _BORROWERS, blocks, parcel_bytes)
                else:
                    self.outbox.append(m.NotLent(transfer))
            case m.Acknowledge(transfer, part):
                self.sender.acknowledge(transfer, part)
            case m.Cancel(key):
                self._cancel(key)
            case m.PeerJoined(peer, endpoint):
                self.links.add(peer, endpoint)
            case m.PeerLeft(peer):
                self.links.remove(peer)
            case m.SendSnapshot():
                self.outbox.append(self._reports.snapshot(is_news=True))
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
            sequence.grammar = self._model.compile_grammar(job.sampling.grammar)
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
                    wanted, position = (fill.wanted, fill.position) if fill else (None, 0)
                    self.outbox.append(m.Admitted(key, sequence.table.match.cached, wanted, position, lendable))
                case Revoked():
                    self._source.cancel(key)
                    self.outbox.append(m.FillFailed(key, "reservation_revoked"))
                case Aborted(_, reason):
                    self.outbox.append(m.GrammarFailed(key, reason))
                    self._cancel(key)
        return bool(events)

    def _advance_fills(self) -> bool:
        outcomes = self._source.advance()
        for outcome in outcomes:
            if isinstance(outcome, Delivered):
                self.outbox.append(m.Filled(outcome.key, outcome.size))
                self.scheduler.finish_fill(self._sequences[outcome.key], outcome.first_token)
                continue
            self.outbox.append(outcome)
            if isinstance(outcome, m.FillFailed):
                logger.warning("a transfer failed (%s); computing its blocks here", outcome.reason)
                self.scheduler.recompute(self._sequences[outcome.request])
        return bool(outcomes)

    def _filling(self, key: int) -> Sequence | None:
        sequence = self._sequences.get(key)
        return sequence if sequence and sequence.state is State.FILLING else None

    def _cancel(self, key: int) -> None:
        self._source.cancel(key)
        self.sender.cancel(key)
        self.end(key)

    def _forget_router(self, tag: int) -> None:
        self._reports.forget_router(tag)
        if orphans := [key for key in {*self._sequences, *self.sender.transfers} if key >> m.ID_BITS == tag]:
            logger.warning("lost a router; dropping its %d requests", len(orphans))
        for key in orphans:
            self._cancel(key)
