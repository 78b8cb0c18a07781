"""What a step holds, and how long a worker finds that such steps take."""

import math
from operator import mul
from typing import NamedTuple, Self

from baton.engine.scheduler.plan import Plan
from baton.messages import Pace

_STEPS_REMEMBERED = 64
_STEPS_NEEDED = 3
_SWEEPS = 24
_TERMS = 5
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
    drafts: int = 0  # verified, for all the decodes together

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """Under attention DP a step lasts as long as its largest part, so a sibling's prompt counts as this rank's."""
        needs, decodes = plan.needs, plan.needs.streams
        prompts = needs.prompts, needs.tokens, needs.pairs, needs.tail
        return cls(decodes, needs.stream_context, *prompts, decodes + needs.outputs, decodes * plan.width)


class StepTimeModel:
    """Fits `Pace` to recent steps by least squares of the relative error, which a stray slow step hardly moves."""

    def __init__(self) -> None:
        self.pace: Pace | None = None
        self.decode_step_s = 0.0
        self.prompt_s = 0.0  # in all the steps so far, beyond what their streams would have taken
        self._width = 0.0  # of the drafts beside the latest prompt
        self._shortest_s = math.inf
        self._forget()

    def predict(self, shape: StepShape, padding: int) -> float:
        """For a step with a prompt; 0 until some have been timed."""
        return sum(map(mul, self._terms, _amounts(shape, padding))) if self.pace else 0.0

    def record(self, shape: StepShape, padding: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if shape.tokens:
            self.prompt_s += max(0.0, seconds - self.decode_step_s) if shape.decodes else seconds
            self._shortest_s = min(self._shortest_s, seconds if shape.samples else math.inf)
            self._width = shape.drafts / shape.decodes if shape.decodes else self._width
            self._fit(_amounts(shape, padding), seconds)
            self._decoded_s = 0.0
            return
        if not 0.9 < self.decode_step_s / seconds < 1.1:  # so that not every step is news
            self.decode_step_s += (seconds - self.decode_step_s) * (0.25 if self.decode_step_s else 1)
        self._decoded_s += seconds
        if self._decoded_s > _LAPSE_S:
            self._forget()

    def _forget(self) -> None:
        self.pace = None
        self._products = [[0.0] * _TERMS for _ in range(_TERMS)]
        self._sums = [0.0] * _TERMS
        self._terms = [0.0] * _TERMS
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
            token_s, step_s, pair_s, decode_s, draft_s = terms
            self.pace = Pace(step_s, token_s, pair_s, decode_s + self._width * draft_s, self._error, self._shortest_s)


def _amounts(shape: StepShape, padding: int) -> list[int]:
    return [shape.tokens + padding, 1, shape.pairs, shape.decodes, shape.drafts]
