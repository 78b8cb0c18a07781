"""Stand-ins for the two roles. They speak the router's protocol, and their parcels only take time."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from baton import messages as m
from baton.bench.simulation.costs import Costs, StepTimes
from baton.bench.simulation.engine import SimulatedEngine
from baton.bench.simulation.timeline import Timeline
from baton.cache.manager import BlockIndices, CacheManager
from baton.config.schema import Config, Role
from baton.engine.scheduler.plan import Event, Revoked, Sampled, Started
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence, State
from baton.sampling import Sample
from baton.worker.reports import Reports

_NO_ENDPOINT = m.Endpoint(b"", 0, 0, None)
_DELIVERY_S = 0.002  # assumed, for packing, relaying, unpacking and verifying a transfer's last parcel


@dataclass
class World:
    config: Config
    costs: Costs
    times: StepTimes
    link_bytes_per_s: float
    timeline: Timeline
    to_router: Callable[[bytes, m.ToRouter], None]
    hashes_of: Callable[[m.Job], list[bytes]]
    on_tokens: Callable[[int, list[float]], None]  # a request id, and when each new token was drawn


class SimulatedWorker(ABC):
    def __init__(self, world: World, role: Role, number: int) -> None:
        costs, self._settings = world.costs, world.config.worker(role)
        self.identity = m.Identity(f"{role}-{number}", role, "simulated", 0)
        self.link = self.identity.id.encode()
        self._world, self._spec = world, costs.cache_spec
        self._block_bytes = {group.name: self._spec.block_bytes(group) for group in self._spec.groups}
        self._histories = [group.name for group in self._spec.groups if group.retention == "history"]
        counts = dict(costs.block_counts)
        for name in self._histories if self._settings.cache_tokens else ():
            counts[name] = min(counts[name], 1 + self._spec.blocks_for(self._settings.cache_tokens or 0))
        step_tokens = self._settings.step_tokens or costs.step_tokens
        cache = CacheManager(self._spec, counts)
        sizes = tuple(tokens for tokens, _ in costs.graphs)
        self.scheduler = Scheduler(cache, self._settings.max_running, step_tokens, costs.max_length, 0, sizes)
        self._engine = SimulatedEngine(self.scheduler, costs, world.times, world.timeline, self._on_steps)
        self._reports = Reports(self.scheduler, self._engine.meter)
        self._sequences: dict[int, Sequence] = {}
        self._incoming: dict[int, tuple[Sequence, int]] = {}  # by transfer id: for whom, and how many bytes
        self._links: dict[str, float] = {}
        self._link_free_at = 0.0  # everything that a worker receives shares one link
        self._inbox: deque[m.ToWorker] = deque()
        self._outbox: list[m.ToRouter] = []
        self._postponed: list[Callable[[], None]] = []  # until the step that holds the host has ended

    def introduction(self) -> list[m.ToRouter]:
        limits = self.scheduler.max_length, self._settings.max_running, self._settings.max_waiting
        info = m.Register(self.identity, {}, self._spec, 2**31, *limits, _NO_ENDPOINT, self.scheduler.step_tokens)
        return [info, self._reports.snapshot()]

    def post(self, message: m.ToWorker) -> None:
        if not self._inbox:
            self._at(0, self._read_inbox)
        self._inbox.append(message)

    def _at(self, moment: float, action: Callable[[], None]) -> None:
        """Then, or as soon after as the host is free."""

        def attend() -> None:
            if self._engine.holds_host:
                self._postponed.append(action)
                self._engine.interrupt()
            else:
                action()
                self._advance()

        self._world.timeline.at(moment, attend)

    def _read_inbox(self) -> None:
        while self._inbox:
            match message := self._inbox.popleft():
                case m.Offer(transfer, _, blocks, last=last, first_token=first):
                    begins = max(self._link_free_at, self._world.timeline.now)
                    self._link_free_at = begins + self._size(blocks) / self._world.link_bytes_per_s
                    if last:
                        self._arrive_later(transfer, first)
                case _:
                    self._handle(message)

    def _arrive_later(self, transfer: int, first: Sample | None) -> None:
        def arrive() -> None:
            sequence, size = self._incoming.pop(transfer, (None, 0))
            if sequence and sequence.state is State.RECEIVING:
                self._outbox.append(self._receipt(transfer, sequence, size))
                self.scheduler.finish_receiving(sequence, first)
                self._engine.interrupt()
                self._digest_events([self._world.timeline.now])

        self._at(self._link_free_at + _DELIVERY_S, arrive)

    def _on_steps(self, step_ends: list[float]) -> None:
        self._digest_events(step_ends)
        postponed, self._postponed = self._postponed, []
        for action in postponed:
            action()
        self._advance()

    def _advance(self) -> None:
        if self._world.costs.host_computes:
            self._send()  # since what the launch brings must wait for its step
        self._engine.launch()
        self._digest_events([])
        if not self._engine.holds_host:
            self._send()
        elif self._outbox:
            self._engine.interrupt()

    def _digest_events(self, step_ends: list[float]) -> None:
        self.scheduler.tidy_up()  # which takes no simulated time
        for event in self.scheduler.take_events():
            self._on_event(event, step_ends)

    def _send(self) -> None:
        outbox, self._outbox = self._outbox, []
        for message in outbox + self._reports.news(self._links):
            self._world.to_router(self.link, message)

    def _new_sequence(self, key: int, job: m.Job) -> Sequence:
        sequence = self._sequences[key] = Sequence(self._spec, key, job)
        sequence.table.hashes.adopt(self._world.hashes_of(job))
        self._reports.note_arrival(key)
        self._engine.interrupt()
        return sequence

    def _size(self, blocks: BlockIndices) -> int:
        return sum(len(indices) * self._block_bytes[name] for name, indices in blocks.items())

    @abstractmethod
    def _handle(self, message: m.ToWorker) -> None: ...

    @abstractmethod
    def _on_event(self, event: Event, step_ends: list[float]) -> None: ...

    @abstractmethod
    def _receipt(self, transfer: int, sequence: Sequence, size: int) -> m.ToRouter: ...


class SimulatedDecodeWorker(SimulatedWorker):
    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Generate(request, job, bypass, chunk_tokens):
                sequence = self._new_sequence(request, job)
                sequence.bypass, sequence.chunk_tokens = bypass, chunk_tokens
                self.scheduler.add(sequence)
            case m.Expect(request, transfer):
                self._incoming[transfer] = self._sequences[request], self._size(self._sequences[request].wanted)
            case m.RunLocally(request) if self._sequences[request].state is State.RECEIVING:
                self.scheduler.recompute(self._sequences[request])
                self._engine.interrupt()
            case m.Lend(transfer, request, wanted):
                is_cached = self.scheduler.cache.find(self._sequences[request].table.hashes, wanted)
                offer = m.Offer(transfer, 0, wanted, [], 0, True, None)
                self._outbox.append(offer if is_cached else m.PullEnded(transfer, 0, "not_lent"))
            case m.PeerJoined(peer):
                self._links = self._links | {peer: self._world.link_bytes_per_s}

    def _on_event(self, event: Event, step_ends: list[float]) -> None:
        sequence = event.sequence
        match event:
            case Started():
                wanted = sequence.wanted if sequence.state is State.RECEIVING else None
                cached = sequence.table.match.cached
                self._outbox.append(
                    m.Admitted(sequence.request, cached, wanted, sequence.handoff_at, sequence.lendable)
                )
            case Revoked():
                self._outbox.append(m.HandoffFailed(sequence.request, "reservation_revoked"))
            case Sampled(_, sample, finish_reason):
                self._world.on_tokens(sequence.request, step_ends)
                self._outbox.append(m.Tokens(sequence.request, sample, finish_reason))
                if finish_reason:
                    del self._sequences[sequence.request]

    def _receipt(self, transfer: int, sequence: Sequence, size: int) -> m.ToRouter:
        return m.HandoffDone(sequence.request, size)


class SimulatedPrefillWorker(SimulatedWorker):
    def __init__(self, world: World, role: Role, number: int) -> None:
        super().__init__(world, role, number)
        self._unsent: dict[int, BlockIndices] = {}
        self._pulls: dict[int, int] = {}

    def _handle(self, message: m.ToWorker) -> None:
        match message:
            case m.Prefill(transfer, job, _, wanted, pull=pull, yields=yields):
                submitted = self._new_sequence(transfer, job)
                submitted.end, submitted.on_computed = len(job.tokens) + 1, self._offer_history
                submitted.yields, self._unsent[transfer] = yields, dict(wanted)
                if pull:
                    submitted.bypass, submitted.handoff_at = m.Bypass(pull.limit), pull.position
                    self._pulls[transfer] = pull.transfer
                self.scheduler.add(submitted)
            case m.RunLocally(key) if (sequence := self._sequences.get(key)) and sequence.state is State.RECEIVING:
                self.scheduler.recompute(sequence)
            case m.CancelPrefill(key):
                self.scheduler.end(self._sequences.pop(key))
                self._pulls.pop(key, None)
                del self._unsent[key]

    def _offer_history(self, sequence: Sequence) -> None:
        unsent, full = self._unsent[sequence.request], sequence.computed // self._spec.block_tokens
        ready = {name: [index for index in unsent[name] if index < full] for name in self._histories}
        unsent.update({name: unsent[name][len(indices) :] for name, indices in ready.items()})
        self._outbox.append(m.Offer(sequence.request, 0, ready, [], 0, False, None))

    def _on_event(self, event: Event, step_ends: list[float]) -> None:
        sequence, key = event.sequence, event.sequence.request
        match event:
            case Started() if sequence.state is State.RECEIVING:
                self._incoming[self._pulls[key]] = sequence, self._size(sequence.wanted)
                self._outbox.append(m.Borrow(self._pulls[key], sequence.wanted))
            case Revoked():
                self._outbox.append(m.PullEnded(self._pulls[key], 0, "reservation_revoked"))
            case Sampled(_, sample):
                self._outbox.append(m.Offer(key, 0, self._unsent[key], [], 0, True, sample))

    def _receipt(self, transfer: int, sequence: Sequence, size: int) -> m.ToRouter:
        return m.PullEnded(transfer, size)
