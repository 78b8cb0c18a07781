"""Decides what each step computes.

A step holds every stream, and then chunks of prompts in order of rank, as far as the prompt budget allows. A sequence
that needs a source reserves its blocks and waits outside the batch; one whose next blocks another is already getting
waits for that one. Neither holds anybody up. A sequence that is short of blocks does: no later one reserves any, and
once no reservation is left, no later one starts. When a running sequence is short of blocks, the last reservation is
revoked, and failing that the last sequence is preempted.

When a sequence's turn comes and a tier or a peer has more of it than the pools, it first restores that to the pools.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import chain, count, islice
from operator import attrgetter

from msgspec.structs import replace

from baton.cache.manager import BlockTable, CacheManager
from baton.cache.matching import NO_MATCH, Match
from baton.cache.sizing import fills_beside_a_full_batch
from baton.engine.scheduler.aging import STARTS_PER_PROMOTION, promote
from baton.engine.scheduler.buckets import Buckets, Needs
from baton.engine.scheduler.plan import (
    ON_DEVICE,
    Aborted,
    Chunk,
    Event,
    Matched,
    Outcome,
    Plan,
    Prefilled,
    Restoring,
    Revoked,
    Sampled,
    needs_of,
)
from baton.engine.scheduler.prompt_budget import PromptBudget
from baton.engine.scheduler.sequence import Restore, Sequence, State
from baton.messages import Bypass
from baton.sampling import Sample

_RESERVABLE_SHARE = 0.5  # of the history pool; a lone reservation may exceed it
_by_rank = attrgetter("rank")


class _OutOfBlocksError(Exception):
    """A running sequence cannot grow."""


class Scheduler:
    """A step may be planned while the one before it runs."""

    def __init__(
        self,
        cache: CacheManager,
        max_running: int,
        step_tokens: int,
        max_length: int,
        draft_reach: int = 0,
        buckets: Buckets | None = None,
    ) -> None:
        """`draft_reach` is how many positions a round of drafting may write."""
        self.cache = cache
        self.max_running = max_running
        self.max_length = min(max_length, cache.history_tokens)
        self.buckets = buckets or Buckets()
        self.sibling_streams = 0  # under attention DP: those of the other ranks, which a prompt here delays too
        self.budget = PromptBudget(step_tokens, self.buckets, cache.spec.replay_tail > 0)
        self.waiting: list[Sequence] = []
        self.reserved: list[Sequence] = []  # restoring, filling or filled
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.find_restore: Callable[[Sequence, Match], Restore | None] = lambda sequence, match: None
        self.on_release: Callable[[BlockTable], None] = lambda table: None  # of an ended sequence, just before
        self._ended: list[Sequence] = []  # that still hold blocks
        self._draft_reach = draft_reach
        self._free_rows = list(range(max_running, 0, -1))
        self._new_rows: dict[int, Sequence] = {}  # that the device has yet to learn of
        self._arrivals, self._starts = count(), count(1)
        self._steps_in_flight = 0
        self._events: list[Event] = []

    def queued_tokens(self) -> tuple[int, int]:
        """Of prompts that are still to be computed here: all, and those that yield."""
        totals = [0, 0]
        for sequence in chain(self.waiting, self.reserved, self.running):
            totals[sequence.rank.yields] += sequence.tokens_to_compute
        return sum(totals), totals[True]

    def prompt_tokens_due(self) -> int:
        """About how many the next step will hold."""
        startable = (
            [each for each in self.waiting if not each.needs_fill and not each.leader] if self._free_rows else []
        )
        prompts = [each for each in (*self.running, *startable) if not each.is_decoding]
        tokens = sum(each.tokens_to_compute - each.in_flight for each in prompts)
        return min([tokens, self.budget.step_tokens, *(each.chunk_tokens for each in prompts if each.chunk_tokens)])

    def add(self, sequence: Sequence) -> None:
        sequence.rank = sequence.rank._replace(arrival=next(self._arrivals))
        sequence.end = min(sequence.end, self.max_length)
        self._match(sequence)
        self.waiting.append(sequence)

    def end(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence, whatever its state."""
        if sequence.state is not State.ENDED:
            self._queue_of(sequence).remove(sequence)
            sequence.state = State.ENDED
            self._ended.append(sequence)

    def release_ended(self) -> bool:
        """Publish and free their blocks. That takes longer the longer a prompt is, so a hand-off goes first."""
        ended, self._ended = self._ended, [sequence for sequence in self._ended if sequence.in_flight]
        for sequence in ended:
            self.cache.commit(sequence.table, sequence.computed)
            if not sequence.in_flight:
                self.on_release(sequence.table)
                self._release(sequence)
        return len(ended) > len(self._ended)

    def finish_fill(self, sequence: Sequence, first_token: Sample | None) -> None:
        """A source has filled and verified all that the sequence wanted."""
        assert sequence.fill and sequence.state is State.FILLING
        sequence.state, sequence.computed, sequence.fill.first_token = State.FILLED, sequence.fill.position, first_token
        others = chain(self.waiting, (each for each in self.reserved if each.state is State.FILLED))
        if self._is_ready(sequence) and len(self._free_rows) > sum(each.rank < sequence.rank for each in others):
            self._start_filled(sequence)
        if sequence.state is State.FILLED or not first_token:  # a stream's blocks are published behind its first step
            self.cache.commit(sequence.table, sequence.computed)

    def finish_restore(self, sequence: Sequence, *, is_verified: bool) -> None:
        """The sequence waits again, and its next match finds the restored blocks."""
        if is_verified:
            self.cache.publish_match(sequence.table)
        self.cache.release(sequence.table)
        self.reserved.remove(sequence)
        self.waiting.append(sequence)
        sequence.state, sequence.restore = State.WAITING, None

    def recompute(self, sequence: Sequence) -> None:
        """Take a sequence's blocks away. It keeps its rank, and is computed here."""
        self._queue_of(sequence).remove(sequence)
        self.cache.commit(sequence.table, sequence.computed)
        self._release(sequence)
        sequence.state, sequence.fill, sequence.computed = State.WAITING, None, 0
        sequence.expected_tokens = len(sequence.tokens)
        if sequence.scores_prompt:
            sequence.prompt_logprobs = []
        self.waiting.append(sequence)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def plan(self, width: int = 0) -> Plan | None:
        """`width` is how many drafts a stream should get."""
        while self.running or self.waiting or self.reserved:
            self.release_ended()
            try:
                streams, width = self._plan_streams(width)
                prompts = self._plan_prompts()
                break
            except _OutOfBlocksError:
                if self._steps_in_flight:
                    return None  # launched steps still use their blocks, so evict only once they have run
                self._evict_one()
        else:
            return None
        if not streams and not prompts:
            return None
        new_rows, self._new_rows = list(self._new_rows.values()), {}
        plan = Plan(streams, prompts, width, new_rows, [], needs_of(streams, prompts))
        for chunk in plan.chunks:
            sequence = chunk.sequence
            sequence.in_flight += chunk.reach
            if unsent := sequence.table.unsent:
                plan.new_blocks.extend((group, sequence.row, index, block) for group, index, block in unsent)
                unsent.clear()
        self._steps_in_flight += 1
        return plan

    def commit(self, plan: Plan, outcome: Outcome) -> None:
        """The oldest launched step has run."""
        self._steps_in_flight -= 1
        samples, scores = iter(outcome.samples), iter(outcome.scores)
        for place, chunk in enumerate(plan.chunks):
            sequence, sample = chunk.sequence, next(samples) if chunk.samples else None
            if chunk.scored:
                sequence.prompt_logprobs += islice(scores, chunk.scored)
            sequence.in_flight -= chunk.reach
            if sequence.state is State.RUNNING:
                sequence.computed += len(chunk.tokens)
                if sequence.scores_prompt and sequence.computed == sequence.job.prompt_length:
                    sequence.finish_scoring()
                    if not chunk.samples:  # the reply starts from a prefix hit on what was scored
                        self.recompute(sequence)
                        continue
                self._advance(sequence, sample, is_prompt=place >= len(plan.streams))
                if sequence.state is State.RUNNING:
                    self.cache.commit(sequence.table, sequence.computed)

    def _plan_streams(self, width: int) -> tuple[list[Chunk], int]:
        decoding = [each for each in self.running if each.is_decoding and each.next_position + 1 < each.end]
        has_use_for_drafts = any(len(each.job.tokens) + 1 < each.end for each in decoding)  # a hand-off has none
        if not has_use_for_drafts or max(each.next_position for each in decoding) > self.max_length - self._draft_reach:
            width = 0
        reach, chunks = self._draft_reach if width else 1, []
        for sequence in decoding:
            start = sequence.next_position
            chunks.append(Chunk(sequence, start, sequence.tokens[start:] or [ON_DEVICE], True, reach))
            if not self.cache.extend(sequence.table, start + reach):
                raise _OutOfBlocksError
        padded = self.buckets.padded_streams(Needs(len(chunks), prompts=1), width)
        self.budget.begin_step(padded * (1 + width), any(each.is_decoding for each in self._new_rows.values()))
        return chunks, width

    def _prompts(self) -> list[Sequence]:
        """Those that a step could start or continue."""
        started = (each for each in self.running if not each.is_decoding and each.next_position < len(each.tokens))
        return [*self.waiting, *(each for each in self.reserved if each.state is State.FILLED), *started]

    def _plan_prompts(self) -> list[Chunk]:
        chunks, is_held_up = [], False
        for sequence in sorted(self._prompts(), key=_by_rank):
            if sequence.state is State.FILLED and self._free_rows and self._is_ready(sequence):
                self._start_filled(sequence)
                continue
            if sequence.state is State.WAITING:
                is_held_up |= not self._admit(sequence, is_held_up)
            if sequence.state is State.RUNNING and (chunk := self._prompt_chunk(sequence)):
                if not self.cache.extend(sequence.table, chunk.start + chunk.reach):
                    raise _OutOfBlocksError
                self.budget.take(sequence, self._is_alone(sequence), len(chunk.tokens))
                chunks.append(chunk)
        return chunks

    def _prompt_chunk(self, sequence: Sequence) -> Chunk | None:
        start, known, job = sequence.next_position, len(sequence.tokens), sequence.job
        stop = min(start + self.budget.allowance(sequence, self._is_alone(sequence)), known)
        if (grain := self.cache.spec.prefill_grain) > 1 and start < stop < known:
            stop = min(stop, known - 2) // grain * grain
            if stop <= start and self.budget.is_untouched:  # it overruns the budget, or it would never run
                stop = start + grain if start + grain < known - 1 else known
        if stop <= start:
            return None
        for image in job.images:
            if image.indivisible and image.start < stop < image.stop:
                stop = image.start if image.start > start else image.stop  # the latter overruns the budget
        scored = min(stop, known - 1) - start if sequence.scores_prompt else 0
        samples = stop == known >= job.prompt_length and not sequence.only_scores
        return Chunk(sequence, start, sequence.tokens[start:stop], samples, stop - start, scored)

    def _admit(self, sequence: Sequence, is_held_up: bool) -> bool:
        """Reserve for a waiting sequence or start it, if its turn has come. False if it is short of blocks."""
        if sequence.leader:
            leader, blocks = sequence.leader
            if leader.state in (State.RESTORING, State.FILLING, State.RUNNING) and leader.table.complete < blocks:
                return True
            sequence.leader = None
            self._match(sequence)
        elif sequence.needs_fill and self.cache.holds(sequence.table, sequence.held):
            self._match(sequence)  # more of it has been cached since it arrived, so it may now take the bypass
        if not self._has_turn(sequence, is_held_up):
            return True
        match = self._match(sequence)  # which may change whether it needs a fill
        if self._find_leader(sequence, match) or not self._has_turn(sequence, is_held_up):
            return True
        if sequence.needs_fill and not self._may_reserve(sequence):
            return False
        if sequence.restore:
            return self._start_restore(sequence, sequence.restore)
        return self._reserve(sequence, match) if sequence.needs_fill else self._resume(sequence, match)

    def _has_turn(self, sequence: Sequence, is_held_up: bool) -> bool:
        if sequence.needs_fill:
            return not is_held_up
        if not self._free_rows or not self._is_ready(sequence):
            return False
        if is_held_up and all(each.state is State.RESTORING for each in self.reserved):
            return False
        if sequence.restore and sum(each.state is State.RESTORING for each in self.reserved) >= len(self._free_rows):
            return False
        return self.budget.allowance(sequence, self._is_alone(sequence)) > 0

    def _match(self, sequence: Sequence) -> Match:
        """Returns what the pools have. The sequence's route and its work also count what it could restore."""
        own = NO_MATCH if sequence.scores_prompt else self.cache.match(sequence.table)
        may_restore = sequence.restores_left and not sequence.scores_prompt
        sequence.restore = self.find_restore(sequence, own) if may_restore else None
        match = sequence.restore.match if sequence.restore else own
        start = match.resumable
        if fill := sequence.fill:
            bypasses = fill.bypass.applies(len(sequence.tokens), match.cached)
            fill.is_needed = not bypasses and self.cache.lacks(sequence.table, match, fill.position)
            start = fill.position if fill.is_needed else start
        sequence.held, sequence.expected_tokens = own.held, len(sequence.tokens) - start
        return own

    def _find_leader(self, sequence: Sequence, match: Match) -> bool:
        """Look for a sequence that is about to publish blocks which this one lacks."""
        size, hashes = self.cache.spec.block_tokens, sequence.table.hashes
        first = match.held // size
        usable = self.cache.spec.restart_limit(len(sequence.tokens), sequence.job.prompt_length) // size
        for other in () if sequence.scores_prompt else chain(self.running, self.reserved):
            theirs, stop = other.table.hashes, min(usable, other.table.hashes.full_blocks)
            if not other.table.complete <= first < stop or theirs[first] != hashes[first]:
                continue
            shared = bisect_left(range(stop), True, first, key=lambda index: theirs[index] != hashes[index])
            # A fill can take any time. Wait for another's only if it brings half of what this one's own would.
            if other.state is State.FILLING and not (sequence.needs_fill and 2 * (shared - first) >= usable - first):
                continue
            if other.state is State.RESTORING and not sequence.restore:
                continue
            # The leader inherits its follower's rank, or the follower would be served after all that it outranks.
            other.rank = min(other.rank, sequence.rank._replace(arrival=other.rank.arrival))
            sequence.leader = other, shared
            if sequence.fill and shared == usable and sequence.job.tokens == other.job.tokens:
                # Another choice for the same prompt: the end of it is not worth a second hand-off.
                sequence.fill.bypass = Bypass(max(sequence.fill.bypass.limit, len(sequence.tokens) - shared * size))
            return True
        return False

    def _may_reserve(self, sequence: Sequence) -> bool:
        places = max(self.max_running - len(self.running), fills_beside_a_full_batch(self.max_running))
        tokens = sum(len(each.tokens) for each in (*self.reserved, sequence))
        has_room = len(self.reserved) < places and tokens <= _RESERVABLE_SHARE * self.cache.history_tokens
        return has_room or not self.reserved

    def _start_restore(self, sequence: Sequence, restore: Restore) -> bool:
        wanted = self.cache.reserve_match(sequence.table, restore.match, self._spare_blocks())
        if wanted is None:
            return False
        self.waiting.remove(sequence)
        self.reserved.append(sequence)
        sequence.state, sequence.restores_left = State.RESTORING, sequence.restores_left - 1
        self._events.append(Restoring(sequence, restore, wanted))
        return True

    def _reserve(self, sequence: Sequence, match: Match) -> bool:
        assert sequence.fill
        wanted = self.cache.reserve(sequence.table, match, sequence.fill.position, self._spare_blocks())
        if wanted is None:
            return False
        self.waiting.remove(sequence)
        self.reserved.append(sequence)
        sequence.state, sequence.fill.wanted = State.FILLING, wanted
        self._events.append(Matched(sequence, sequence.fill, 0 if match.window_floor else match.resumable))
        return True

    def _resume(self, sequence: Sequence, match: Match) -> bool:
        if not self.cache.resume(sequence.table, match, self._spare_blocks()):
            return False
        sequence.computed = match.resumable
        chunk = self._prompt_chunk(sequence)
        if not chunk or not self.cache.extend(sequence.table, chunk.start + chunk.reach):
            self.cache.release(sequence.table)
            sequence.computed = 0
            return False
        self._start(sequence)
        self._events.append(Matched(sequence))
        return True

    def _start_filled(self, sequence: Sequence) -> None:
        assert sequence.fill
        self._start(sequence)
        self._advance(sequence, sequence.fill.first_token, is_prompt=True)

    def _start(self, sequence: Sequence) -> None:
        self._queue_of(sequence).remove(sequence)
        self.running.append(sequence)
        sequence.state, sequence.row = State.RUNNING, self._free_rows.pop()
        self._new_rows[sequence.row] = sequence
        if (starts := next(self._starts)) % STARTS_PER_PROMOTION == 0:
            promote(self._prompts(), sequence, starts)

    def _advance(self, sequence: Sequence, sample: Sample | str | None, *, is_prompt: bool) -> None:
        """Report what a step or a fill has brought, and end the sequence if that was its last."""
        ends = sequence.computed == len(sequence.tokens)
        if isinstance(sample, str):
            self._events.append(Aborted(sequence, sample))
            self.end(sequence)
            return
        if is_prompt:
            self._events.append(Prefilled(sequence))
        if sample:
            finish_reason = None
            for kept, token in enumerate(sample.tokens, 1):
                if finish_reason := sequence.append(token):
                    sample = replace(sample, tokens=sample.tokens[:kept], logprobs=sample.logprobs[:kept])
                    break
            sequence.computed, ends = len(sequence.tokens) - 1, bool(finish_reason)  # accepted drafts have been run
            self._events.append(Sampled(sequence, sample, finish_reason))
        if ends:
            self.end(sequence)

    def _evict_one(self) -> None:
        victim = max(self.reserved or self.running, key=_by_rank)
        if victim.state is State.RESTORING:
            self._events.append(Revoked(victim, victim.restore))
            victim.loan = None
            self.finish_restore(victim, is_verified=False)
            return
        if victim.state is State.FILLING:
            self._events.append(Revoked(victim, None))
        self.preemptions += victim.state is State.RUNNING
        self.recompute(victim)

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.table)
        if sequence.row:
            self._new_rows.pop(sequence.row, None)
            self._free_rows.append(sequence.row)
            sequence.row = 0

    def _is_ready(self, sequence: Sequence) -> bool:
        return sequence.grammar is None or sequence.grammar.done()

    def _is_alone(self, sequence: Sequence) -> bool:
        others = len(self.running) + len(self.reserved) - (sequence.state is State.RUNNING)
        return not others and not self.sibling_streams

    def _spare_blocks(self) -> int:
        """One for each running sequence to grow into."""
        return len(self.running)

    def _queue_of(self, sequence: Sequence) -> list[Sequence]:
        if sequence.state is State.WAITING:
            return self.waiting
        return self.running if sequence.state is State.RUNNING else self.reserved
