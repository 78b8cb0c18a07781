"""What passes between the scheduler, the runner and the worker."""

from typing import NamedTuple

from baton.cache.manager import BlockIndices
from baton.engine.scheduler.buckets import Needs
from baton.engine.scheduler.sequence import Fill, Restore, Sequence
from baton.images import Image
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
    scored: int = 0  # how many of its tokens are followed by a prompt token whose log-probability is wanted


class Plan(NamedTuple):
    streams: list[Chunk]  # one generated token each
    prompts: list[Chunk]
    width: int  # drafts to verify, on average over the streams
    new_rows: list[Sequence]
    new_blocks: list[tuple[int, int, int, int]]  # (group number, row, index, block)
    needs: Needs  # under attention DP, the most that any rank needs

    @property
    def chunks(self) -> list[Chunk]:
        return self.streams + self.prompts


def needs_of(streams: list[Chunk], prompts: list[Chunk]) -> Needs:
    return Needs(
        streams=len(streams),
        prompts=len(prompts),
        tokens=sum(len(chunk.tokens) for chunk in prompts),
        tail=sum(count_tail(chunk.start, len(chunk.tokens), chunk.sequence.replay_floor) for chunk in prompts),
        outputs=sum(chunk.samples for chunk in prompts),
        context=max((chunk.start + chunk.reach for chunk in streams + prompts), default=0),
        is_irregular=any(chunk.scored or images_in(chunk) for chunk in prompts),
        stream_context=sum(chunk.start for chunk in streams),
        pairs=sum(len(chunk.tokens) * (chunk.start + len(chunk.tokens) // 2) for chunk in prompts),
    )


def images_in(chunk: Chunk) -> tuple[Image, ...]:
    stop = chunk.start + len(chunk.tokens)
    return tuple(image for image in chunk.sequence.job.images if image.start < stop and chunk.start < image.stop)


class Outcome(NamedTuple):
    samples: list[Sample | str]  # for each chunk that samples; a string says why its grammar could not be followed
    scores: list[Logprobs]  # for each scored token


class Matched(NamedTuple):
    """The sequence has pinned its match. Repeated after a preemption."""

    sequence: Sequence
    fill: Fill | None = None  # set if it now waits for a source
    lendable: int = 0  # with a fill: the prefix that was cached whole, windows included


class Restoring(NamedTuple):
    """The sequence has reserved the blocks of its restore."""

    sequence: Sequence
    restore: Restore
    wanted: BlockIndices


class Revoked(NamedTuple):
    """The sequence lost its reservation to a running one, and waits again."""

    sequence: Sequence
    restore: Restore | None  # what the reservation was for, if not for its fill


class Prefilled(NamedTuple):
    """More of the sequence's prompt is final. If that ends the sequence, it holds its blocks until `release_ended`."""

    sequence: Sequence


class Sampled(NamedTuple):
    sequence: Sequence
    sample: Sample  # without any tokens past the sequence's end
    finish_reason: FinishReason | None


class Aborted(NamedTuple):
    """The sequence has ended, because its grammar could not be followed."""

    sequence: Sequence
    reason: str


Event = Matched | Restoring | Revoked | Prefilled | Sampled | Aborted
