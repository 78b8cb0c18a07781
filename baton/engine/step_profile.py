"""Times an engine's steps over a grid of batch sizes, widths of drafts, chunk sizes and contexts."""

import random
import statistics
import time
from collections.abc import Callable

from baton.engine.engine import BUSY_WAIT_S, Engine
from baton.engine.scheduler.sequence import Sequence
from baton.engine.speculation.draft_budget import DraftBudget
from baton.engine.step_time import StepShape
from baton.messages import Job
from baton.sampling import Sampling

Timing = tuple[StepShape, float]
_REPEATS = 3
_DECODE_STEPS = 9
_SHORTEST_CHUNK = 16
METHOD = (
    f"Each timing is from the end of one step to the end of the next, host work included: the median of {_REPEATS} "
    f"steps with a prompt, or of {_DECODE_STEPS} without. Tokens are random, and sequences share their context."
)


class StepProfile:
    def __init__(self, engine: Engine, vocab_size: int, longest_context: int) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._vocab_size = vocab_size
        self._widths = engine.draft_budget.widths
        self._random = random.Random(0)
        self._seen: list[Timing] = []
        self._last_step_ended = 0.0
        engine.on_step = self._note
        room, block = self._scheduler.max_length, self._scheduler.cache.spec.block_tokens
        self._longest_chunk = min(self._scheduler.budget.step_tokens, room // 4)
        self._context = self._tokens(min(longest_context, room // 2) // block * block)

    def run(self, max_running: int, report: Callable[[str], None]) -> list[Timing]:
        timings = self._prefill([*self._context, 0])[1:]  # the first step warms up
        timings = timings[:: max(1, len(timings) // 8)]
        block, longest = self._scheduler.cache.spec.block_tokens, len(self._context)
        for length in sorted({0, longest // 8 // block * block, longest}):
            report(f"timing steps at a context of {length:,} tokens")
            context = self._context[:length]
            decoding: list[Sequence] = []
            for batch in [0, *_doublings(1, max_running)]:
                decoding += [self._add(context + self._tokens(8), None) for _ in range(batch - len(decoding))]
                for width in self._widths if batch else [0]:
                    self._engine.draft_budget = DraftBudget(width, shorten=False)
                    if batch:
                        timings.append(self._decode(batch))
                    has_chunks = batch in (0, 1 << max_running.bit_length() >> 2) and batch < max_running
                    if has_chunks and width in (0, self._widths[-1]):
                        timings += self._chunks(context, batch * (1 + width))
            for sequence in decoding:
                self._scheduler.end(sequence)
            self._run_until(lambda: not self._engine.busy)
        return timings

    def _chunks(self, context: list[int], stream_tokens: int) -> list[Timing]:
        timings = []
        longest = max(1, self._longest_chunk - stream_tokens)
        for tokens in sorted(
            {*_doublings(_SHORTEST_CHUNK, longest), max(1, longest * 3 // 8), max(1, longest * 5 // 8)}
        ):
            timings.append(_median([self._prefill(context + self._tokens(tokens))[-1] for _ in range(_REPEATS)]))
        return timings

    def _decode(self, batch: int) -> Timing:
        def steady() -> list[Timing]:
            wanted = batch, batch * self._engine.draft_budget.widest, 0
            return [each for each in self._seen if (each[0].decodes, each[0].drafts, each[0].tokens) == wanted]

        self._run_until(lambda: len(steady()) > _DECODE_STEPS or len(self._seen) > 100 * _DECODE_STEPS)
        return _median(steady()[1:] or self._seen)  # a small cache may not hold the whole batch

    def _prefill(self, prompt: list[int]) -> list[Timing]:
        sequence = self._add(prompt, 1)
        self._run_until(lambda: len(sequence.tokens) > len(prompt))
        return [each for each in self._seen if each[0].tokens]

    def _add(self, prompt: list[int], reply: int | None) -> Sequence:
        sampling = Sampling(max_tokens=reply or self._scheduler.max_length - len(prompt))
        sequence = Sequence(self._scheduler.cache.spec, 0, Job(prompt, len(prompt), sampling))
        self._scheduler.add(sequence)
        return sequence

    def _run_until(self, condition: Callable[[], bool]) -> None:
        self._seen = []
        if not self._engine.busy:
            self._last_step_ended = time.perf_counter()
        while not condition():
            if not self._engine.advance():
                if not self._engine.busy:
                    return
                time.sleep(BUSY_WAIT_S)  # as a worker does
            self._scheduler.take_events()

    def _note(self, shape: StepShape) -> None:
        began, self._last_step_ended = self._last_step_ended, time.perf_counter()
        self._seen.append((shape, round(self._last_step_ended - began, 6)))

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._vocab_size // 8, self._vocab_size * 7 // 8), k=count)


def _median(timings: list[Timing]) -> Timing:
    middle = statistics.median_low(seconds for _, seconds in timings)
    return next(each for each in timings if each[1] == middle)


def _doublings(first: int, last: int) -> list[int]:
    return sorted({first << power for power in range(last.bit_length()) if first << power < last} | {max(1, last)})
