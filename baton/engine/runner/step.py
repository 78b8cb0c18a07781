"""A plan, reduced to what a device is told. The first rank of a worker sends it to the others."""

from typing import NamedTuple

from msgspec import Struct

from baton.engine.scheduler.plan import Chunk, count_tail
from baton.images import Image
from baton.sampling import Sampling


class Span(NamedTuple):
    row: int
    start: int
    tokens: list[int]
    replay_floor: int = 0
    window_floor: int = 0
    held: int = 0
    samples: bool = True
    scored: int = 0
    images: tuple[Image, ...] = ()  # those that it overlaps

    @property
    def tail_length(self) -> int:
        return count_tail(self.start, len(self.tokens), self.replay_floor)


PADDING = Span(row=0, start=0, tokens=[0], samples=False)


class NewRow(NamedTuple):
    row: int
    sampling: Sampling
    tokens: list[int]  # so far, if a drafter needs them


class Step(Struct, tag=True, array_like=True):
    spans: list[Span]
    new_rows: list[NewRow]
    new_blocks: list[tuple[int, int, int, int]]
    is_decode: bool
    width: int


def span_of(chunk: Chunk) -> Span:
    sequence, match, start = chunk.sequence, chunk.sequence.table.match, chunk.start
    floors, stop = (sequence.replay_floor, match.window_floor), start + len(chunk.tokens)
    images = sequence.images and tuple(each for each in sequence.images if each.start < stop and start < each.stop)
    return Span(sequence.row, start, chunk.tokens, *floors, match.held, chunk.samples, chunk.scored, images)
