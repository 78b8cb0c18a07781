"""The prefill kernel in Gluon, for Hopper GPUs and 16-bit heads of width 64, 128 or 256.

One warp group gathers tiles of keys and of values into a ring. Two more each own 64 rows, and one works out a
softmax while the other's products run. Their registers hold one segment's values; those of the segments before it are
*parked* in memory.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.attention.paged.hopper_rows import GROUP_ROWS, as_operand, by_row, softmax, start_scores
from baton.kernels.attention.paged.hopper_tiles import (
    COPIES,
    SHARED,
    allocate_ring,
    release,
    request_tile,
    take,
    tile_slots,
)
from baton.kernels.attention.paged.triton_kernel import PER_STEP, first_visible, locate_tile
from baton.kernels.attention.segments import (
    LOG2_E,
    NO_PEAK,
    merge_totals,
    starts_segment,
)
from baton.kernels.dependent_launch import await_inputs


class Tiling(NamedTuple):
    keys: int
    stages: int  # tiles in the ring
    parks_in_shared_memory: bool


ROWS = gl.constexpr(128)
TILINGS = {64: Tiling(128, 8, True), 128: Tiling(128, 4, True), 256: Tiling(64, 4, False)}  # by head width
_PARKED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


def prefill(operands: tuple[Any, ...], programs: int) -> None:
    """Takes the operands of `prefill_kernel`."""
    queries, head_dim = operands[0], operands[-1].head_dim
    tiling, parking = TILINGS[head_dim], None
    if not tiling.parks_in_shared_memory:
        parking = queries.new_empty(programs, ROWS.value, head_dim, dtype=torch.float32)
    _prefill_kernel[(programs,)](*operands, parking, tiling.stages, launch_pdl=True, enable_fp_fusion=False)


@gluon.jit(do_not_specialize=[*PER_STEP, "sequence_count", "split_queries"])
def _prefill_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_stride: gl.tensor,
    table_rows: gl.tensor,
    positions: gl.tensor,
    query_starts: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    sequence_count: gl.tensor,
    split_queries: gl.tensor,
    SHAPE: gl.constexpr,
    parking: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    GROUP: gl.constexpr = SHAPE.group
    HEAD_DIM: gl.constexpr = SHAPE.head_dim
    await_inputs(True)
    kv_head, first_token, query_count, first_pair = locate_tile(
        query_starts, sequence_count, SHAPE.kv_heads, GROUP, ROWS
    )
    if (query_count <= split_queries) | (first_pair >= query_count * GROUP):
        return
    first_position = gl.load(positions + first_token)
    blocks = block_table + gl.load(table_rows + first_token).to(gl.int64) * table_stride
    start = first_visible(first_position + first_pair // GROUP, SHAPE) if SHAPE.window else gl.to_tensor(0)
    stop = first_position + gl.minimum((first_pair + ROWS - 1) // GROUP + 1, query_count)

    dtype: gl.constexpr = queries.dtype.element_ty
    held = gl.allocate_shared_memory(dtype, [2, GROUP_ROWS, HEAD_DIM], SHARED)
    if parking is None:
        shared = gl.allocate_shared_memory(gl.float32, [2, GROUP_ROWS, HEAD_DIM], _PARKED)
        parked = (shared.index(0), shared.index(1))
    else:
        parking += gl.program_id(0).to(gl.int64) * (ROWS * HEAD_DIM)
        parked = (parking, parking + GROUP_ROWS * HEAD_DIM)
    ring = allocate_ring(dtype, STAGES, 2, SHAPE)
    first_head = (first_token.to(gl.int64) * SHAPE.kv_heads + kv_head) * (GROUP * HEAD_DIM)
    work = (queries + first_head, out + first_head, kv_head, first_pair, query_count, first_position, start, stop)
    cache = (keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, blocks)
    gl.warp_specialize(
        [
            (_attend, (ring, held, parked[0], work, sinks, 0, parking is None, SHAPE)),
            (_attend, (ring, held, parked[1], work, sinks, 1, parking is None, SHAPE)),
            (_gather, (ring, cache, start, stop, SHAPE)),
        ],
        [4, 4],
        [216, 72],
    )


@gluon.jit
def _gather(ring: gl.tuple, cache: gl.tuple, start: gl.tensor, stop: gl.tensor, SHAPE: gl.constexpr) -> None:
    origin = start // SHAPE.keys * SHAPE.keys
    for tile in range(gl.cdiv(stop - origin, SHAPE.keys)):
        request_tile(ring, cache, tile_slots(cache[2], origin + tile * SHAPE.keys, start, stop, SHAPE), tile, SHAPE)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _attend(
    ring: gl.tuple,
    held: gl.shared_memory_descriptor,
    parked: gl.tensor,
    work: gl.tuple,
    sinks: gl.tensor,
    SIDE: gl.constexpr,
    IN_SHARED: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    queries, out, kv_head, first_pair, query_count, first_position, start, stop = work
    KEYS: gl.constexpr = SHAPE.keys
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.head_dim, 16])
    first_pair += SIDE * GROUP_ROWS
    q = held.index(SIDE)
    offsets, real = _row_offsets(first_pair, query_count, SHAPE)
    q.store(gl.load(queries + offsets, real, 0.0))
    hopper.fence_async_shared()
    gl.thread_barrier()

    pairs, origin = first_pair + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SCORES)), start // KEYS * KEYS
    own = first_position + pairs // SHAPE.group
    peak = gl.full([GROUP_ROWS], NO_PEAK, gl.float32, gl.SliceLayout(1, SCORES))
    earlier = (peak, gl.zeros_like(peak), gl.to_tensor(False))  # the last says whether any values are parked
    if sinks is not None:
        earlier = (gl.load(sinks + kv_head * SHAPE.group + pairs % SHAPE.group) * LOG2_E, earlier[1] + 1, earlier[2])
    scores = hopper.warpgroup_mma_wait(0, (start_scores(ring, q, gl.to_tensor(0), SCORES),))
    release(ring, gl.to_tensor(0), 1)
    weights, peak, total, _ = softmax(scores, peak, gl.zeros_like(peak), own - origin, SHAPE)
    mixed = gl.full([GROUP_ROWS, SHAPE.head_dim], 0, gl.float32, MIXED)
    state = (mixed, as_operand(weights, q.dtype, MIXED), peak, total, earlier)
    count, edge = gl.cdiv(stop - origin, KEYS), 1
    if not SHAPE.window:
        # Tiles below this need no causal mask.
        edge = gl.maximum(gl.minimum((first_position + first_pair // SHAPE.group) // KEYS, count), 1)
        for tile in range(1, edge):
            state = _advance(ring, q, parked, state, tile, origin, None, IN_SHARED, SHAPE)
    for tile in range(edge, count):
        state = _advance(ring, q, parked, state, tile, origin, own - origin - tile * KEYS, IN_SHARED, SHAPE)
    mixed = hopper.warpgroup_mma(state[1], take(ring, 2 * count - 1), state[0])

    _, total, mixed = _merge(parked, state[4], state[2], state[3], mixed, IN_SHARED)
    q.store((mixed * by_row(1 / total, MIXED)).to(q.dtype))
    gl.thread_barrier()
    offsets, real = _row_offsets(first_pair, query_count, SHAPE)
    gl.store(out + offsets, q.load(COPIES), real)


@gluon.jit
def _row_offsets(first_pair: gl.tensor, query_count: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    GROUP: gl.constexpr = SHAPE.group
    pairs = first_pair + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, COPIES))[:, None]
    heads = (pairs // GROUP).to(gl.int64) * (SHAPE.kv_heads * GROUP) + pairs % GROUP
    lanes = gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, COPIES))[None, :]
    return heads * SHAPE.head_dim + lanes, pairs < query_count * GROUP


@gluon.jit
def _advance(
    ring: gl.tuple,
    q: gl.shared_memory_descriptor,
    parked: gl.tensor,
    state: gl.tuple,
    tile: gl.tensor,
    origin: gl.tensor,
    last_visible: gl.tensor,
    IN_SHARED: gl.constexpr,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """Weigh one tile's keys, and add the values of the tile before."""
    mixed, weights, peak, total, earlier = state
    MIXED: gl.constexpr = mixed.type.layout
    SCORES: gl.constexpr = peak.type.layout.parent
    values = take(ring, 2 * tile - 1)
    scores = start_scores(ring, q, tile, SCORES)
    pending = hopper.warpgroup_mma(weights, values, mixed, is_async=True)
    ready, mixed, _ = hopper.warpgroup_mma_wait(0, (scores, pending, weights))
    release(ring, 2 * tile - 1, 2)
    if starts_segment(origin + tile * SHAPE.keys):
        peak, total, mixed = _merge(parked, earlier, peak, total, mixed, IN_SHARED)
        if IN_SHARED:
            parked.store(mixed)
        else:
            gl.store(parked + _parked_offsets(mixed), mixed)
        earlier = (peak, total, gl.to_tensor(True))
        peak, total, mixed = gl.full_like(peak, NO_PEAK), gl.zeros_like(total), gl.zeros_like(mixed)
    new_weights, peak, total, decay = softmax(ready, peak, total, last_visible, SHAPE)
    return mixed * by_row(decay, MIXED), as_operand(new_weights, q.dtype, MIXED), peak, total, earlier


@gluon.jit
def _merge(
    parked: gl.tensor, earlier: gl.tuple, peak: gl.tensor, total: gl.tensor, mixed: gl.tensor, IN_SHARED: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`segments.merge` of the parked state and a finished segment."""
    MIXED: gl.constexpr = mixed.type.layout
    peak, total, first, second = merge_totals(earlier, (peak, total))
    if earlier[2]:
        before = parked.load(MIXED) if IN_SHARED else gl.load(parked + _parked_offsets(mixed))
        mixed = gl.fma(mixed, by_row(second, MIXED), before * by_row(first, MIXED))
    else:
        mixed *= by_row(second, MIXED)
    return peak, total, mixed


@gluon.jit
def _parked_offsets(mixed: gl.tensor) -> gl.tensor:
    """Runs of eight channels lie row after row, so that a warp's accesses are contiguous."""
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, mixed.type.layout))[:, None]
    lanes = gl.arange(0, mixed.shape[1], gl.SliceLayout(0, mixed.type.layout))[None, :]
    return lanes // 8 * (8 * GROUP_ROWS) + rows * 8 + lanes % 8
