"""Decides what each step computes. Deals in integers only."""

from collections import deque

from baton.cache.manager import CacheManager
from baton.engine.plan import ON_DEVICE, Chunk, Event, Plan, Revoked, Sample, Sampled, Started
from baton.engine.sequence import Sequence, State

_RESERVABLE_SHARE = 0.5  # of the history pool; a lone reservation may exceed it


class Scheduler:
    """First come, first served. One step may be planned while the one before it is still running."""

    def __init__(self, cache: CacheManager, max_running: int, step_tokens: int) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._free_rows = list(range(max_running, 0, -1))
        self._steps_in_flight = 0
        self._events: list[Event] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence, whatever its state."""
        if sequence.state is not State.ENDED:
            self._queue_of(sequence).remove(sequence)
            sequence.state = State.ENDED
            if not sequence.in_flight:
                self._release(sequence)

    def finish_receiving(self, sequence: Sequence, first: Sample) -> None:
        """A peer has filled the reservation, and sampled the next token."""
        self.receiving.remove(sequence)
        self._run(sequence, computed=len(sequence.tokens))
        self._advance(sequence, first)

    def recompute(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It goes to the head of the queue, to be computed here."""
        self._queue_of(sequence).remove(sequence)
        self._release(sequence)
        sequence.state, sequence.local_limit = State.WAITING, None
        self.waiting.appendleft(sequence)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def plan(self) -> Plan | None:
        while (chunks := self._continue_running()) is None:
            if self._steps_in_flight:
                return None  # their blocks cannot be taken, and they may free some
            self._evict_one()
        chunks += self._admit(self._step_tokens - sum(len(chunk.tokens) for chunk in chunks))
        if not chunks:
            return None
        new_blocks = []
        for sequence, _, tokens, _ in chunks:
            sequence.in_flight += len(tokens)
            new_blocks += [(group, sequence.row, index, block) for group, index, block in sequence.holding.unsent]
            sequence.holding.unsent.clear()
        self._steps_in_flight += 1
        return Plan(chunks, new_blocks)

    def commit(self, plan: Plan, samples: list[Sample]) -> None:
        """The oldest launched step has run."""
        self._steps_in_flight -= 1
        drawn = iter(samples)
        for chunk in plan.chunks:
            sequence, sample = chunk.sequence, next(drawn) if chunk.samples else None
            sequence.in_flight -= len(chunk.tokens)
            if sequence.state is State.RUNNING:
                sequence.computed += len(chunk.tokens)
                self._advance(sequence, sample)
            elif not sequence.in_flight:
                self._release(sequence)

    def _continue_running(self) -> list[Chunk] | None:
        """Decodes, then prefills while the step has room. None if a sequence found no block."""
        chunks, budget = [], self._step_tokens
        for sequence in sorted(self.running, key=lambda sequence: len(sequence.tokens) - sequence.computed > 1):
            if chunk := self._next_chunk(sequence, budget):
                if not self.cache.extend(sequence.holding, chunk.start + len(chunk.tokens)):
                    return None
                chunks.append(chunk)
                budget -= len(chunk.tokens)
        return chunks

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk | None:
        start, known = sequence.computed + sequence.in_flight, len(sequence.tokens)
        if not budget or start + 1 >= sequence.end:
            return None
        tokens = sequence.tokens[start : start + budget] if start < known else [ON_DEVICE]
        return Chunk(sequence, start, tokens, samples=start + len(tokens) >= known)

    def _evict_one(self) -> None:
        if self.receiving:
            self._events.append(Revoked(self.receiving[-1]))
            self.recompute(self.receiving[-1])
        else:
            self.preemptions += 1
            self.recompute(self.running[-1])

    def _admit(self, budget: int) -> list[Chunk]:
        chunks = []
        while self.waiting and self._free_rows:
            sequence = self.waiting[0]
            if not budget and sequence.local_limit is None:
                break
            match = self.cache.match(sequence.holding)
            spare = len(self.running) + len(self.receiving)  # a block for each to grow into
            if sequence.local_limit is not None and len(sequence.tokens) - match.cached > sequence.local_limit:
                if not self._may_reserve(sequence):
                    break
                if (wanted := self.cache.reserve(sequence.holding, match, spare)) is None:
                    break
                sequence.state, sequence.wanted = State.RECEIVING, wanted
                self.receiving.append(sequence)
            else:
                if not budget or not self.cache.resume(sequence.holding, match, spare):
                    break
                sequence.computed = match.resumable
                chunk = self._next_chunk(sequence, budget)
                assert chunk is not None
                if not self.cache.extend(sequence.holding, chunk.start + len(chunk.tokens)):
                    self.cache.release(sequence.holding)
                    break
                self._run(sequence, match.resumable)
                chunks.append(chunk)
                budget -= len(chunk.tokens)
            self.waiting.popleft()
            sequence.row = self._free_rows.pop()
            self._events.append(Started(sequence))
        return chunks

    def _may_reserve(self, sequence: Sequence) -> bool:
        reserved = sum(len(other.tokens) for other in self.receiving)
        return not reserved or reserved + len(sequence.tokens) <= _RESERVABLE_SHARE * self.cache.history_tokens

    def _run(self, sequence: Sequence, computed: int) -> None:
        sequence.state, sequence.computed = State.RUNNING, computed
        self.running.append(sequence)

    def _advance(self, sequence: Sequence, sample: Sample | None) -> None:
        if sequence.on_computed:
            sequence.on_computed(sequence)
        finish_reason = sequence.append(sample.token) if sample else None
        self.cache.commit(sequence.holding, sequence.computed)
        if sample:
            self._events.append(Sampled(sequence, sample, finish_reason))
        if finish_reason:
            self.end(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.holding)
        if sequence.row:
            self._free_rows.append(sequence.row)
            sequence.row = 0

    def _queue_of(self, sequence: Sequence) -> deque[Sequence] | list[Sequence]:
        if sequence.state is State.WAITING:
            return self.waiting
        return self.receiving if sequence.state is State.RECEIVING else self.running
