"""The part of a worker that does not depend on its role. Messages go in, messages come out, and nothing waits."""

import logging
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

import torch

from baton import messages as m
from baton.config.schema import Config, Role
from baton.engine.engine import Engine
from baton.engine.lockstep import Proposal
from baton.engine.runner.step import Step
from baton.engine.sampling.grammar import SteeringFactory
from baton.engine.scheduler.plan import Aborted, Event
from baton.engine.scheduler.sequence import Sequence
from baton.engine.startup import build_engine
from baton.errors import ConfigError
from baton.kv_transfer.agent import Agent
from baton.kv_transfer.peer_source import Receiver
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.sender import Sender
from baton.kv_transfer.shards import Copy
from baton.kv_transfer.staging import Staging, staging_bytes
from baton.models.registry import LoadedModel
from baton.worker.device_watch import DeviceWatch
from baton.worker.reports import Reports

logger = logging.getLogger(__name__)
_BLOCKS_HASHED_AT_ONCE = 16
Tell = Callable[[Step | Copy | Proposal], None]


def start_engine(loaded: LoadedModel, config: Config, role: Role, report: Callable[[str], None], tell: Tell) -> Engine:
    reserved, generates = staging_bytes(loaded.model.cache_spec, config.transfer), role == "decode"
    return build_engine(
        loaded, config.worker(role), generates=generates, staging_bytes=reserved, report=report, tell=tell
    )


class Worker(ABC):
    def __init__(
        self,
        identity: m.Identity,
        loaded: LoadedModel,
        config: Config,
        report: Callable[[str], None],
        tell: Tell = lambda message: None,
    ) -> None:
        """`tell` reaches the worker's other ranks."""
        self.identity = identity
        self._loaded = loaded
        self._settings = config.worker(identity.role)
        weight_bytes = torch.cuda.memory_allocated() if loaded.device.type == "cuda" else 0
        self.engine = start_engine(loaded, config, identity.role, report, tell)
        self._steering_for = SteeringFactory(loaded.folder, loaded.model.vocab_size)
        self.scheduler = self.engine.scheduler
        self.cache = self.scheduler.cache
        self.staging = Staging(self.cache.spec, self.engine.runner.cache, config.transfer, loaded.ranks.tensor, tell)
        self._agent = Agent(f"{identity.id}-{uuid.uuid4().hex}", self.staging.buffer, config.transfer.interfaces)
        self._endpoint = self._agent.endpoint(self.staging.slot_bytes)
        self._reader = Reader(self._agent, loaded.device)
        self._receiver = Receiver(self.cache, self.staging, self._reader, config.transfer.timeout_s)
        self._sender = Sender(self.cache, self.staging)
        self._sequences: dict[int, Sequence] = {}
        self._unhashed: deque[Sequence] = deque()
        self._outbox: list[m.ToRouter] = []
        self._watch = DeviceWatch(weight_bytes + sum(each.nbytes for each in self.engine.runner.cache.arenas.values()))
        self._reports = Reports(self.scheduler, self.engine.meter)
        self._set_up(config)

    @property
    def busy(self) -> bool:
        """Whether the device or a transfer is at work, so that `advance` will soon have something to do."""
        return self.engine.busy or self._receiver.busy or self._sender.busy

    def introduction(self) -> list[m.ToRouter]:
        """What a router must be told when it connects."""
        registration = m.Register(
            identity=self.identity,
            fingerprint=self._loaded.fingerprint,
            cache_spec=self.cache.spec,
            vocab_size=self._loaded.model.vocab_size,
            max_length=self.scheduler.max_length,
            max_running=self._settings.max_running,
            max_waiting=self._settings.max_waiting,
            endpoint=self._endpoint,
            step_tokens=self.scheduler.step_tokens,
        )
        return [registration, self._reports.snapshot(), self._reports.status]

    def handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Refuse(reason):
                raise ConfigError(f"the router refused this worker: {reason}")
            case m.SendSnapshot():
                self._outbox.append(self._reports.snapshot(is_news=True))
            case m.RouterGone(tag):
                self._reports.forget_router(tag)
                self._drop_requests(tag)
            case _:
                self._handle(message)

    def advance(self) -> bool:
        """Do what can be done now. Returns whether there may be more."""
        progressed = self.engine.advance()
        progressed |= self._digest_events()
        progressed |= self._advance_transfers()
        return self._digest_events() or progressed or self._do_a_chore()

    def take_messages(self) -> list[m.ToRouter]:
        """Everything since the last call. It travels as one frame, so a request's end arrives with its cache events."""
        device = self._watch.working_bytes(), self._watch.late_kernels
        outbox, self._outbox = self._outbox + self._reports.news(self._link_speeds(), *device), []
        return outbox

    def close(self) -> None:
        self._reader.close()
        self._watch.close()

    def _new_sequence(self, key: int, job: m.Job) -> Sequence:
        sequence = Sequence(self.cache.spec, key, job, self._steering_for(job))
        self._sequences[key] = sequence
        self._unhashed.append(sequence)
        self._reports.note_arrival(key)
        return sequence

    def _end(self, key: int) -> None:
        if sequence := self._sequences.pop(key, None):
            self.scheduler.end(sequence)
            if sequence in self._unhashed:
                self._unhashed.remove(sequence)

    def _do_a_chore(self) -> bool:
        """In idle moments. Hashing a long prompt, or even freeing it, would otherwise hold a hand-off up."""
        if self.scheduler.tidy_up():
            return True
        if not self._unhashed:
            return False
        if not self._unhashed[0].table.hashes.work_ahead(_BLOCKS_HASHED_AT_ONCE):
            self._unhashed.popleft()
        return True

    def _digest_events(self) -> bool:
        events = self.scheduler.take_events()
        for event in events:
            if isinstance(event, Aborted):
                self._outbox.append(m.GrammarFailed(event.sequence.request, event.reason))
            else:
                self._on_event(event)
        return bool(events)

    def _drop_requests(self, tag: int) -> None:
        if orphans := [key for key in {*self._sequences, *self._sender.transfers} if key >> m.ID_BITS == tag]:
            logger.warning("lost a router; dropping its %d requests", len(orphans))
        for key in orphans:
            self._cancel(key)

    def _link_speeds(self) -> dict[str, float]:
        return {}

    @abstractmethod
    def _set_up(self, config: Config) -> None: ...

    @abstractmethod
    def _handle(self, message: m.ToWorker) -> None: ...

    @abstractmethod
    def _on_event(self, event: Event) -> None: ...

    @abstractmethod
    def _advance_transfers(self) -> bool: ...

    @abstractmethod
    def _cancel(self, key: int) -> None: ...
