"""What passes between the scheduler, the runner and the worker."""

from typing import NamedTuple

from baton.engine.sequence import Sequence
from baton.sampling import FinishReason, Logprobs

ON_DEVICE = -1  # stands for a token that a launched step is still sampling


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    samples: bool  # whether the next token is drawn after it


class Plan(NamedTuple):
    chunks: list[Chunk]
    new_blocks: list[tuple[int, int, int, int]]  # (group number, row, index, block)

    @property
    def is_decode(self) -> bool:
        return all(len(chunk.tokens) == 1 and chunk.samples for chunk in self.chunks)


class Sample(NamedTuple):
    token: int
    logprobs: Logprobs | None


class Started(NamedTuple):
    """The sequence has pinned its match, and is running or receiving. Repeated after a preemption."""

    sequence: Sequence


class Revoked(NamedTuple):
    """The sequence lost its reservation to a running one, and waits to be computed here."""

    sequence: Sequence


class Sampled(NamedTuple):
    sequence: Sequence
    sample: Sample
    finish_reason: FinishReason | None


Event = Started | Revoked | Sampled
