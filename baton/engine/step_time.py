"""What a step holds, and how long a worker finds that such steps take."""

import math
from operator import mul
from typing import NamedTuple, Self

from baton.engine.scheduler.plan import Plan, count_tail
from baton.messages import Pace

_STEPS_REMEMBERED = 64
_STEPS_NEEDED = 3
_SWEEPS = 24
# A fit that keeps prompts away from a worker would never be corrected, so it lapses after this much decoding.
_LAPSE_S = 30.0


class StepShape(NamedTuple):
    decodes: int
    decode_context: int  # summed over them
    chunks: int  # of prompts
    tokens: int  # in those chunks
    pairs: int  # of such a token and an earlier position
    tail_tokens: int  # those of the tokens that are at or past their replay floor
    samples: int

    @classmethod
    def of(cls, plan: Plan) -> Self:
        decodes = context = tokens = pairs = tail_tokens = samples = 0
        for sequence, start, chunk_tokens, sampled, _ in plan.chunks:
            count = len(chunk_tokens)
            samples += sampled
            if count == 1 and (plan.is_decode or start >= sequence.prompt_length):
                decodes += 1
                context += start
            else:
                tokens += count
                pairs += count * (start + count // 2)
                tail_tokens += count_tail(start, count, sequence.replay_floor)
        return cls(decodes, context, len(plan.chunks) - decodes, tokens, pairs, tail_tokens, samples)


class StepTimeModel:
    """Fits `Pace` to recent steps by least squares of the relative error, which a stray slow step hardly moves."""

    def __init__(self, graph_tokens: tuple[int, ...] = ()) -> None:
        self._graph_tokens = graph_tokens
        self.pace: Pace | None = None
        self.decode_step_s = 0.0
        self._shortest_s = math.inf
        self._forget()

    def record(self, shape: StepShape, seconds: float, steps: int = 1) -> None:
        if shape.tokens:
            self._shortest_s = min(self._shortest_s, seconds if shape.samples else math.inf)
            rooms = (size - shape.decodes for size in self._graph_tokens)
            with_padding = next((room for room in rooms if room >= shape.tokens), shape.tokens)
            self._fit([with_padding, 1, shape.pairs, shape.decodes], max(seconds, 1e-6))
            self._decoded_s = 0.0
            return
        if not 0.9 < self.decode_step_s / max(seconds, 1e-6) < 1.1:  # so that not every step is news
            self.decode_step_s += (seconds - self.decode_step_s) * (0.25 if self.decode_step_s else 1)
        self._decoded_s += seconds * steps
        if self._decoded_s > _LAPSE_S:
            self._forget()

    def _forget(self) -> None:
        self.pace = None
        self._products = [[0.0] * 4 for _ in range(4)]
        self._sums = [0.0] * 4
        self._terms = [0.0] * 4
        self._steps = 0
        self._shortest_s = math.inf
        self._error = self._decoded_s = 0.0

    def _fit(self, amounts: list[int], seconds: float) -> None:
        scaled, terms, kept = [amount / seconds for amount in amounts], self._terms, 1 - 1 / _STEPS_REMEMBERED
        self._steps += 1
        if self._steps > _STEPS_NEEDED:
            error = abs(sum(map(mul, terms, scaled)) - 1)
            self._error += (min(error, 1) - self._error) * (1 - kept)
        self._sums = [kept * total + each for total, each in zip(self._sums, scaled, strict=True)]
        self._products = [
            [kept * total + one * other for total, other in zip(row, scaled, strict=True)]
            for row, one in zip(self._products, scaled, strict=True)
        ]
        for _ in range(_SWEEPS):  # coordinate descent, which keeps every term at or above zero
            for index, row in enumerate(self._products):
                if row[index] > 1e-9:
                    terms[index] = max(0.0, terms[index] + (self._sums[index] - sum(map(mul, row, terms))) / row[index])
        if self._steps >= _STEPS_NEEDED:
            token_s, step_s, pair_s, decode_s = terms
            self.pace = Pace(step_s, token_s, pair_s, decode_s, self._error, self._shortest_s)
