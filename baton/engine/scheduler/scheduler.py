"""Decides what each step computes. Deals in integers only."""

from collections import deque
from itertools import chain, islice

from msgspec.structs import replace

from baton.cache.manager import CacheManager
from baton.cache.matching import NO_MATCH, Match
from baton.engine.scheduler.plan import (
    ON_DEVICE,
    Aborted,
    Chunk,
    Event,
    Outcome,
    Paused,
    Plan,
    Revoked,
    Sampled,
    Started,
)
from baton.engine.scheduler.sequence import Sequence, State
from baton.sampling import Sample

_RESERVABLE_SHARE = 0.5  # of the history pool; a lone reservation may exceed it
_SCORED_PER_STEP = 256  # each such token takes a row of logits
PROMPT_ENDS = 2  # under bounded replay, a graph has room for the tails of this many prompts


class Scheduler:
    """First come, first served, but for prompts that yield. A step may be planned while the last one runs."""

    def __init__(
        self,
        cache: CacheManager,
        max_running: int,
        step_tokens: int,
        max_length: int,
        draft_reach: int = 0,
        graph_tokens: tuple[int, ...] = (),
    ) -> None:
        """`draft_reach` is how many positions a round of drafting may write. Steps are padded to `graph_tokens`."""
        self.graph_tokens = graph_tokens
        self.cache = cache
        self.max_length = min(max_length, cache.history_tokens)
        self.waiting: deque[Sequence] = deque()
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._draft_reach = draft_reach
        self._drafted_last = self._prefilled_last = False
        self._owes_a_quick_step = False  # to a stream whose first gap began during a step with a prompt
        self._free_rows = list(range(max_running, 0, -1))
        self._steps_in_flight = 0
        self._events: list[Event] = []
        self._untidy: list[Sequence] = []  # at either end of a hand-off, with blocks yet to publish or to free

    def queued_tokens(self) -> tuple[int, int]:
        """Of prompts that are still to be computed here: all, and those that yield."""
        totals = [0, 0]
        for sequence in chain(self.waiting, self.receiving, self.running):
            totals[sequence.yields] += sequence.tokens_to_compute
        return sum(totals), totals[True]

    def add(self, sequence: Sequence) -> None:
        match = self._match(sequence)
        sequence.expects_peer = self._should_receive(sequence, match)
        done = sequence.handoff_at if sequence.expects_peer else match.resumable
        sequence.expected_tokens = len(sequence.tokens) - done
        place = len(self.waiting)
        while place and self.waiting[place - 1].yields and not sequence.yields:
            place -= 1
        self.waiting.insert(place, sequence)

    def end(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence, whatever its state."""
        if sequence.state is not State.ENDED:
            self._queue_of(sequence).remove(sequence)
            sequence.state = State.ENDED
            if not sequence.in_flight and sequence not in self._untidy:
                self._release(sequence)

    def finish_receiving(self, sequence: Sequence, first: Sample | None) -> None:
        """A peer has filled the reservation and, if that reaches the last token, sampled the next."""
        self.receiving.remove(sequence)
        self._run(sequence, sequence.handoff_at)
        self._owes_a_quick_step |= self._prefilled_last and self._steps_in_flight > 0
        self._advance(sequence, first, was_received=True)

    def tidy_up(self) -> bool:
        """Call it when idle. This takes longer the longer a prompt is, so hand-offs do not wait for it."""
        untidy, self._untidy = self._untidy, []
        for sequence in untidy:
            self.cache.commit(sequence.table, sequence.computed)
            if sequence.state is State.ENDED and not sequence.in_flight:
                self._release(sequence)
        return bool(untidy)

    def recompute(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It goes to the head of the queue, to be computed here."""
        self.tidy_up()
        self._queue_of(sequence).remove(sequence)
        self._release(sequence)
        sequence.state, sequence.bypass = State.WAITING, None
        sequence.expects_peer, sequence.expected_tokens = False, len(sequence.tokens)
        sequence.prompt_logprobs = []
        self.waiting.appendleft(sequence)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def plan(self, width: int = 0) -> Plan | None:
        """`width` is how many drafts a decoding sequence should get."""
        last_start = self.max_length - self._draft_reach
        if not width or any(each.next_position > last_start for each in self.running if each.is_decoding):
            return self._plan(decodes=True, prefills=True, width=0)
        # A step with drafts holds nothing else, so the two kinds take turns.
        for drafting in (not self._drafted_last, self._drafted_last):
            if plan := self._plan(decodes=drafting, prefills=not drafting, width=width * drafting):
                self._drafted_last = drafting
                return plan
        return None

    def commit(self, plan: Plan, outcome: Outcome) -> None:
        """The oldest launched step has run."""
        self.tidy_up()
        self._steps_in_flight -= 1
        samples, scores = iter(outcome.samples), iter(outcome.scores)
        for chunk in plan.chunks:
            sequence, sample = chunk.sequence, next(samples) if chunk.samples else None
            sequence.prompt_logprobs += islice(scores, chunk.scored)
            sequence.in_flight -= chunk.reach
            if sequence.state is State.RUNNING:
                sequence.computed += len(chunk.tokens)
                self._advance(sequence, sample)
            elif not sequence.in_flight:
                self._release(sequence)

    def _plan(self, *, decodes: bool, prefills: bool, width: int) -> Plan | None:
        if self.waiting:
            self.tidy_up()
        while (chunks := self._continue_running(decodes, prefills, width)) is None:
            if self.tidy_up():
                continue
            if self._steps_in_flight:
                return None  # their blocks cannot be taken, and they may free some
            self._evict_one()
        if prefills:
            chunks += self._admit(chunks)
        if not chunks:
            return None
        plan = Plan(chunks, [], [], all(chunk.sequence.is_decoding for chunk in chunks), width)
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.in_flight += chunk.reach
            if not sequence.row_is_set:
                sequence.row_is_set = True
                plan.new_rows.append(sequence)
            unsent = sequence.table.unsent
            plan.new_blocks.extend((group, sequence.row, index, block) for group, index, block in unsent)
            unsent.clear()
        self._steps_in_flight += 1
        self._prefilled_last, self._owes_a_quick_step = not plan.is_decode, False
        return plan

    def _continue_running(self, decodes: bool, prefills: bool, width: int) -> list[Chunk] | None:
        """Decodes, then prefills while the step has room. None if a sequence found no block."""
        sequences = [each for each in self.running if decodes and each.is_decoding]
        prompts = [each for each in self.running if prefills and not each.is_decoding]
        sequences += sorted(prompts, key=lambda each: each.yields)
        chunks: list[Chunk] = []
        budget = self.step_tokens
        for sequence in sequences:
            allowed = self._paced(sequence, budget, chunks)
            if chunk := self._next_chunk(sequence, allowed, self._draft_reach if width else 0):
                if not self.cache.extend(sequence.table, chunk.start + chunk.reach):
                    return None
                chunks.append(chunk)
                budget -= self._cost(chunk)
        return chunks

    def _next_chunk(self, sequence: Sequence, budget: int, reach: int = 0) -> Chunk | None:
        start, known = sequence.next_position, len(sequence.tokens)
        if budget <= 0 or start + 1 >= sequence.end or start == sequence.pause_at:
            return None
        if start >= known:
            return Chunk(sequence, start, [ON_DEVICE], samples=True, reach=reach or 1)
        if sequence.scores_prompt:
            budget = min(budget, max(1, budget * _SCORED_PER_STEP // self.step_tokens))
        stop = min(start + budget, sequence.pause_at or known)
        for image in sequence.images:
            if image.indivisible and image.start < stop < image.stop:
                stop = image.start if image.start > start else image.stop  # the latter overruns the budget
        return Chunk(sequence, start, sequence.tokens[start:stop], stop == known, reach or stop - start)

    def _paced(self, sequence: Sequence, budget: int, chunks: list[Chunk]) -> int:
        """How much of what is left of a step a sequence may take."""
        if sequence.yields and sequence.state is State.RUNNING:
            claimed = sum(each.expected_tokens for each in self.waiting if not each.yields)
            return min(budget, max(budget - claimed, self.cache.spec.block_tokens))  # they may not fit until it ends
        if sequence.chunk_tokens is None or sequence.is_decoding:
            return budget
        if len(self.running) + len(self.receiving) == (sequence.state is State.RUNNING):
            return budget
        if self._owes_a_quick_step and chunks:
            return 0
        taken = [chunk for chunk in chunks if not chunk.sequence.is_decoding]
        smallest = min(each.chunk_tokens or budget for each in (sequence, *(chunk.sequence for chunk in taken)))
        if self.graph_tokens and smallest <= self.graph_tokens[-1]:  # padding takes as long as tokens do
            if self.cache.spec.replay_tail and len(taken) >= PROMPT_ENDS:
                return 0
            rooms = (size - (len(chunks) - len(taken)) for size in self.graph_tokens)
            smallest = max((room for room in rooms if 0 < room <= smallest), default=smallest)
        return min(budget, smallest - sum(len(chunk.tokens) for chunk in taken))

    def _cost(self, chunk: Chunk) -> int:
        return max(len(chunk.tokens), chunk.scored * self.step_tokens // _SCORED_PER_STEP)

    def _evict_one(self) -> None:
        if self.receiving:
            self._events.append(Revoked(self.receiving[-1]))
            self.recompute(self.receiving[-1])
        else:
            self.preemptions += 1
            self.recompute(self.running[-1])

    def _admit(self, planned: list[Chunk]) -> list[Chunk]:
        """In order, but past those that wait only for room in a step or for another's prefix."""
        chunks: list[Chunk] = []
        budget, place, step_is_full = self.step_tokens - sum(map(self._cost, planned)), 0, False
        while place < len(self.waiting) and self._free_rows:
            sequence = self.waiting[place]
            allowed = 0 if step_is_full else self._paced(sequence, budget, planned + chunks)
            if allowed <= 0 and not sequence.expects_peer:
                place, step_is_full = place + 1, True
                continue
            match = self._match(sequence)
            sequence.expects_peer = self._should_receive(sequence, match)
            if self._follows_another(sequence, match) or (allowed <= 0 and not sequence.expects_peer):
                place += 1
                continue
            if sequence.expects_peer:
                if not self._reserve(sequence, match):
                    break
            elif chunk := self._resume(sequence, match, allowed):
                chunks.append(chunk)
                budget -= self._cost(chunk)
            else:
                break
            del self.waiting[place]
            sequence.row = self._free_rows.pop()
            self._events.append(Started(sequence))
        return chunks

    def _match(self, sequence: Sequence) -> Match:
        return NO_MATCH if sequence.scores_prompt else self.cache.match(sequence.table)

    def _follows_another(self, sequence: Sequence, match: Match) -> bool:
        """Whether a running sequence is about to publish the next block that this one could use."""
        spec = self.cache.spec
        index, stop = match.held // spec.block_tokens, match.held + spec.block_tokens
        if sequence.scores_prompt or stop > spec.restart_limit(len(sequence.tokens), sequence.prompt_length):
            return False
        wanted = sequence.table.hashes[index]
        for other in self.running:
            if other.computed < stop <= other.prompt_length and other.table.hashes[index] == wanted:
                other.yields &= sequence.yields  # or it would make way for one that waits for it
                return True
        return False

    def _should_receive(self, sequence: Sequence, match: Match) -> bool:
        if sequence.bypass is None or sequence.bypass.applies(len(sequence.tokens), match.cached):
            return False
        return self.cache.lacks(sequence.table, match, sequence.handoff_at)

    def _reserve(self, sequence: Sequence, match: Match) -> bool:
        reserved = sum(len(other.tokens) for other in self.receiving)
        if reserved and reserved + len(sequence.tokens) > _RESERVABLE_SHARE * self.cache.history_tokens:
            return False
        wanted = self.cache.reserve(sequence.table, match, sequence.handoff_at, self._spare_blocks())
        if wanted is not None:
            sequence.state, sequence.wanted = State.RECEIVING, wanted
            sequence.expected_tokens = len(sequence.tokens) - sequence.handoff_at
            sequence.lendable = 0 if match.window_floor else match.resumable
            self.receiving.append(sequence)
        return wanted is not None

    def _resume(self, sequence: Sequence, match: Match, budget: int) -> Chunk | None:
        sequence.computed = match.resumable
        chunk = self._next_chunk(sequence, budget)
        if not chunk or not self.cache.resume(sequence.table, match, self._spare_blocks()):
            return None
        if not self.cache.extend(sequence.table, chunk.start + chunk.reach):
            self.cache.release(sequence.table)
            return None
        self._run(sequence, match.resumable)
        return chunk

    def _spare_blocks(self) -> int:
        """One for each admitted sequence to grow into."""
        return len(self.running) + len(self.receiving)

    def _run(self, sequence: Sequence, computed: int) -> None:
        sequence.state, sequence.computed = State.RUNNING, computed
        self.running.append(sequence)

    def _advance(self, sequence: Sequence, sample: Sample | None, *, was_received: bool = False) -> None:
        if sequence.on_computed:
            sequence.on_computed(sequence)
        event: Event | None = Paused(sequence) if sequence.computed == sequence.pause_at else None
        if sample:
            event = self._append(sequence, sample)
        ends = bool(event.finish_reason if isinstance(event, Sampled) else event)
        is_sent = ends and sequence.on_computed
        if is_sent or (was_received and not ends):  # a reply's end must travel with its cache events
            self._untidy.append(sequence)
        else:
            self.cache.commit(sequence.table, sequence.computed)
        if event:
            self._events.append(event)
        if ends:
            self.end(sequence)

    def _append(self, sequence: Sequence, sample: Sample) -> Sampled | Aborted:
        finish_reason = None
        for kept, token in enumerate(sample.tokens, 1):
            if finish_reason := sequence.append(token):
                sample = replace(sample, tokens=sample.tokens[:kept], logprobs=sample.logprobs[:kept])
                break
        sequence.computed = len(sequence.tokens) - 1  # accepted drafts have been run
        if sequence.steering and (error := sequence.steering.error):
            return Aborted(sequence, error)
        return Sampled(sequence, sample, finish_reason)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.table)
        if sequence.row:
            self._free_rows.append(sequence.row)
            sequence.row, sequence.row_is_set = 0, False

    def _queue_of(self, sequence: Sequence) -> deque[Sequence] | list[Sequence]:
        if sequence.state is State.WAITING:
            return self.waiting
        return self.receiving if sequence.state is State.RECEIVING else self.running
