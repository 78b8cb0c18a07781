"""A softmax over a long context whose bits do not depend on how the work is split.

Keys form *segments* at fixed positions: 512 keys each up to 8,192, and then eight for each doubling. Every segment
has a running softmax of its own, over tiles at fixed positions too, and the segments are merged in order. So one
program that walks them all gets the same result as one program for each.

Scores are in base 2. A softmax's state is its peak, its total weight, and its weighted values.
"""

import itertools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.exact_sum import from_fixed_point, to_fixed_point

_MERGED_AT_ONCE = tl.constexpr(4)  # segments whose loads are in flight together
SHORTEST = tl.constexpr(512)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a state without keys holds no NaN and merges as nothing
LOG2_E = tl.constexpr(math.log2(math.e))


def segment_count(length: int) -> int:
    starts = (SHORTEST.value * ((8 + i % 8) << (i // 8 - 1) if i >= 8 else i) for i in itertools.count())
    return next(index for index, start in enumerate(starts) if start >= length)


def segment_storage(like: Tensor, queries: int, segments: int) -> tuple[Tensor, Tensor]:
    """For queries like [T, heads, width]: room for each segment's weighted values, and for its peak and total."""
    _, heads, width = like.shape
    parts, totals = (like.new_empty(queries, segments, heads, each, dtype=torch.float32) for each in (width, 2))
    return parts, totals


@triton.jit
def segment_start(index: tl.tensor) -> tl.tensor:
    index = tl.cast(index, tl.int32)
    return tl.where(index < 8, index, (8 + index % 8) << tl.maximum(index // 8 - 1, 0)) * SHORTEST


@triton.jit
def starts_segment(position: tl.tensor) -> tl.tensor:
    """For a position above 0."""
    units = position // SHORTEST
    return (position % SHORTEST == 0) & ((units & -units) * 16 > units)


@triton.jit
def merge_totals(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, ...]:
    """From two (peak, total): the merged pair, and the factors for the earlier and the later values."""
    peak = tl.maximum(earlier[0], later[0])
    first, second = tl.exp2(earlier[0] - peak), tl.exp2(later[0] - peak)
    return peak, tl.fma(later[1], second, earlier[1] * first), first, second


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple) -> tuple[tl.tensor, ...]:
    peak, total, first, second = merge_totals(earlier, later)
    return peak, total, tl.fma(later[2], second[:, None], earlier[2] * first[:, None])


@triton.jit
def absorb(state: tl.tuple, scores: tl.tensor, scale: tl.tensor, values: tl.tensor) -> tuple[tl.tensor, ...]:
    """Add one tile to a segment's state. Hidden keys score minus infinity, and a tile of those changes nothing."""
    peak, total, mixed = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return new_peak, tl.fma(total, decay, from_fixed_point(tl.sum(to_fixed_point(weights), 1))), mixed


@triton.jit
def empty_state(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    return tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, LANES], tl.float32)


@triton.jit
def store_state(stored: tl.tuple, places: tl.tensor, state: tl.tuple, real: tl.tensor, WIDTH: tl.constexpr) -> None:
    """`places` number (query, segment, head) in `segment_storage`."""
    lanes = tl.arange(0, state[2].shape[1])[None, :]
    tl.store(stored[0] + places[:, None] * WIDTH + lanes, state[2], real[:, None] & (lanes < WIDTH))
    tl.store(stored[1] + 2 * places, state[0], real)
    tl.store(stored[1] + 2 * places + 1, state[1], real)


@triton.jit
def merge_stored(
    state: tl.tuple,
    stored: tl.tuple,
    places: tl.tensor,
    first_key: tl.tensor,
    last_key: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Merge the segments that hold these keys. `places` are those of segment 0."""
    lanes, first = tl.arange(0, state[2].shape[1])[None, :], 0
    while segment_start(first) <= last_key:
        for offset in tl.static_range(_MERGED_AT_ONCE):
            seen = (segment_start(first + offset) <= last_key) & (segment_start(first + offset + 1) > first_key)
            own = places + (first + offset) * HEADS
            part = tl.load(stored[0] + own[:, None] * WIDTH + lanes, seen & (lanes < WIDTH), 0.0)
            peak, total = tl.load(stored[1] + 2 * own, seen, NO_PEAK), tl.load(stored[1] + 2 * own + 1, seen, 0.0)
            state = merge(state, (peak, total, part))
        first += _MERGED_AT_ONCE
    return state
