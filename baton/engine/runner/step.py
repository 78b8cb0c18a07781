"""A plan, reduced to what a device is told. The first rank of a worker sends it to the others."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from baton.engine.scheduler.buckets import Buckets, Needs
from baton.engine.scheduler.plan import Chunk, Plan, count_tail, images_in
from baton.images import Image
from baton.sampling import Sampling


class Span(NamedTuple):
    """A chunk without its sequence."""

    row: int
    start: int
    tokens: list[int]  # a stream's are its token, and a place for each draft
    replay_floor: int = 0
    window_floor: int = 0
    held: int = 0
    samples: bool = False
    scored: int = 0
    images: tuple[Image, ...] = ()  # those that it overlaps

    @property
    def tail_length(self) -> int:
        return count_tail(self.start, len(self.tokens), self.replay_floor)


class Step(Struct, tag=True, array_like=True):
    streams: list[Span]
    prompts: list[Span]
    width: int
    needs: Needs
    new_rows: list[tuple[int, Sampling, Sequence[int], int]]  # (row, sampling, tokens so far, prompt length)
    new_blocks: list[tuple[int, int, int, int]]

    @property
    def stream_tokens(self) -> int:
        return len(self.streams) * (1 + self.width)


def step_of(plan: Plan, buckets: Buckets) -> Step:
    needs, for_drafts = plan.needs, [0] * plan.width
    streams = [_span(chunk, chunk.tokens + for_drafts) for chunk in plan.streams]
    streams += [Span(0, 0, [0, *for_drafts])] * (buckets.padded_streams(needs, plan.width) - len(streams))
    prompts = [_span(chunk, chunk.tokens, images_in(chunk)) for chunk in plan.prompts]
    if not streams and not prompts:  # an idle rank under attention DP, which still serves its experts
        prompts.append(Span(0, 0, [0], replay_floor=0 if needs.tail else 1))
    rows = [(each.row, each.job.sampling, each.tokens, each.job.prompt_length) for each in plan.new_rows]
    return Step(streams, prompts, plan.width, needs, list(rows), plan.new_blocks)


def _span(chunk: Chunk, tokens: list[int], images: tuple[Image, ...] = ()) -> Span:
    sequence, match = chunk.sequence, chunk.sequence.table.match
    floors = sequence.replay_floor, match.window_floor
    return Span(sequence.row, chunk.start, tokens, *floors, match.held, chunk.samples, chunk.scored, images)
