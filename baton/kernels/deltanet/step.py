"""Which snapshot each sequence of a step continues from, and which ones it leaves.

A block's snapshot is the state after the last certain token that reached the block, and the layer's inputs around that
point: those that the convolution looks back on, then those of the drafts. A step that starts among these drafts first
runs the accepted ones again. They are its *replayed* tokens.

Between the kernels, tokens lie in *rows*: each sequence's tokens, after `max_drafts` places for replayed ones.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_LONGEST_CHUNK = 64


def prefill_grain(block_tokens: int, dtype: torch.dtype) -> int:
    """Cut at multiples of this, a prompt forms the same chunks as it does whole. Float32 is exact enough without."""
    return 1 if dtype == torch.float32 else min(block_tokens, _LONGEST_CHUNK)


class Heads(NamedTuple):
    key_count: int
    value_count: int
    key_dim: int
    value_dim: int

    @property
    def channels(self) -> int:
        """Of all queries, then all keys, then all values."""
        return 2 * self.key_count * self.key_dim + self.value_count * self.value_dim

    @property
    def inputs(self) -> int:
        """The channels, then each value head's write strength, then each one's decay."""
        return self.channels + 2 * self.value_count


class Span(NamedTuple):
    """One sequence's part in a step."""

    token: int  # index in the batch of the token at `start`
    start: int
    certain: int  # the positions from here to `stop` are drafts
    stop: int
    replayed: int
    source: int  # the block to continue from; -1 at position 0
    target: int  # the block of `start`
    table_row: int


class Tiles(NamedTuple):
    """Work that is cut from sequences of lengths that only the device knows."""

    places: Tensor  # [N, 2]: a sequence, and an index within it. Spare tiles lie past the last sequence's end.
    firsts: Tensor  # [S]: each sequence's first tile


class Chunks(NamedTuple):
    """Sequences with several certain tokens, cut at multiples of `positions`, so that every block ends a chunk."""

    positions: int
    tiles: Tiles
    sequences: Tensor  # [S], longest first
    sequence_count: Tensor  # how many of them have chunks


@dataclass
class Step:
    """Make one for each step, before any layer has run; its layers share it. Tensors are int32, as in `Batch`."""

    block_table: Tensor
    table_rows: Tensor
    positions: Tensor
    query_starts: Tensor
    draft_depths: Tensor | None
    is_decode: bool  # no sequence has two certain tokens
    block_tokens: int
    max_drafts: int
    reached: Tensor | None  # [blocks, ...]: first, the position that each snapshot's state has reached. For drafts.
    dtype: torch.dtype

    def __post_init__(self) -> None:
        token, counts = self.query_starts[:-1], self.query_starts.diff()
        inside = token.clamp(max=len(self.positions) - 1)  # the last sequences may be empty
        start, row = self.positions[inside], self.table_rows[inside]
        certain = stop = start + counts
        if self.is_decode:
            certain = stop.minimum(start + 1)
        elif self.draft_depths is not None:  # a sequence's last depth counts its drafts
            certain = (stop - self.draft_depths[self.query_starts[1:] - 1]).maximum(start)
        before = self.block_table[row, (start - 1).clamp(min=0) // self.block_tokens]
        target = self.block_table[row, start // self.block_tokens]
        fresh = start == 0
        if self.reached is None:
            replayed = torch.zeros_like(start)
        else:  # clamped because padding reads arbitrary values from the scratch block
            replayed = (start - self.reached.flatten(1)[:, 0][before]).clamp(0, self.max_drafts).minimum(start)
        self.spans = torch.stack([token, start, certain, stop, replayed, before.masked_fill(fresh, -1), target, row], 1)
        self.row_count = len(self.positions) + len(token) * self.max_drafts
        self._even_tiles: dict[int, Tiles] = {}

    @cached_property
    def host_spans(self) -> list[Span]:
        return [Span(*values) for values in self.spans.tolist()]

    @cached_property
    def host_targets(self) -> list[dict[int, int]]:
        """The blocks that each sequence's tokens touch, by index in its table."""
        size, spans = self.block_tokens, self.host_spans
        touched = [range(s.start // size, (s.stop - 1) // size + 1 if s.stop > s.start else 0) for s in spans]
        rows = [span.table_row for span, indices in zip(spans, touched, strict=True) for _ in indices]
        blocks = iter(self.block_table[rows, [index for indices in touched for index in indices]].tolist())
        return [{index: next(blocks) for index in indices} for indices in touched]

    def even_tiles(self, size: int) -> Tiles:
        """Every sequence in runs of `size` tokens, from its first replayed one."""
        if size not in self._even_tiles:
            _, start, _, stop, replayed, *_ = self.spans.unbind(1)
            counts = (stop - start + replayed + size - 1) // size
            self._even_tiles[size] = _number_tiles(counts, self.row_count // size + len(counts))
        return self._even_tiles[size]

    @cached_property
    def chunks(self) -> Chunks:
        # Exact float32 products use no tensor cores, and larger ones would not fit in registers.
        size = min(self.block_tokens, 16 if self.dtype == torch.float32 else _LONGEST_CHUNK)
        _, start, certain, stop, replayed, *_ = self.spans.unbind(1)
        chunked = certain - start > 1
        counts = ((stop - 1) // size - (start - replayed) // size + 1) * chunked
        tiles = _number_tiles(counts, self.row_count // size + 2 * len(counts))
        return Chunks(size, tiles, counts.argsort(descending=True).int(), chunked.sum(dtype=torch.int32))


def _number_tiles(counts: Tensor, bound: int) -> Tiles:
    ends = counts.cumsum(0, dtype=torch.int32)
    firsts, numbers = ends - counts, torch.arange(bound, dtype=torch.int32, device=counts.device)
    owners = torch.searchsorted(ends, numbers, right=True, out_int32=True).clamp(max=len(counts) - 1)
    return Tiles(torch.stack([owners, numbers - firsts[owners]], 1), firsts)


@triton.jit
def load_span(spans: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """The fields of `Span`."""
    at = spans + sequence * 8
    return (
        tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4),
        tl.load(at + 5).to(tl.int64), tl.load(at + 6).to(tl.int64), tl.load(at + 7).to(tl.int64),
    )  # fmt: skip
