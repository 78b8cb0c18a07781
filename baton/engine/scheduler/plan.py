"""What passes between the scheduler, the runner and the worker."""

from typing import NamedTuple

from baton.engine.scheduler.sequence import Sequence
from baton.sampling import FinishReason, Logprobs, Sample

ON_DEVICE = -1  # stands for a token that a launched step is still sampling; the device also knows its position


def count_tail(start: int, count: int, replay_floor: int) -> int:
    """How many of a run of tokens are at or past their replay floor."""
    return max(0, min(count, start + count - replay_floor))


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int  # for a token that is on the device, an upper bound
    tokens: list[int]
    samples: bool  # whether the next token is drawn after it
    reach: int  # how many positions it may write, drafts included

    @property
    def scored(self) -> int:
        """How many of its tokens are followed by a prompt token whose log-probability is wanted."""
        sequence = self.sequence
        if not sequence.scores_prompt or len(sequence.tokens) > sequence.prompt_length:
            return 0
        return max(0, min(len(self.tokens), sequence.prompt_length - 1 - self.start))


class Plan(NamedTuple):
    chunks: list[Chunk]
    new_rows: list[Sequence]
    new_blocks: list[tuple[int, int, int, int]]  # (group number, row, index, block)
    is_decode: bool  # every chunk is one generated token
    width: int  # drafts to verify, on average over the chunks


class Outcome(NamedTuple):
    samples: list[Sample]  # one for each chunk that samples
    scores: list[Logprobs]  # one for each scored token


class Started(NamedTuple):
    """The sequence has pinned its match, and is running or receiving. Repeated after a preemption."""

    sequence: Sequence


class Revoked(NamedTuple):
    """The sequence lost its reservation to a running one, and waits to be computed here."""

    sequence: Sequence


class Sampled(NamedTuple):
    sequence: Sequence
    sample: Sample  # without any tokens past the sequence's end
    finish_reason: FinishReason | None


class Paused(NamedTuple):
    """The sequence has reached `pause_at`, and ended."""

    sequence: Sequence


class Aborted(NamedTuple):
    """The sequence has ended, because its grammar could not be followed."""

    sequence: Sequence
    reason: str


Event = Started | Revoked | Sampled | Paused | Aborted
