"""The decode kernel in Gluon, for the heads that `hopper_prefill` takes.

A *task* is one segment of one sequence, and an *item* is a task for one KV head. One program runs on each
multiprocessor and takes item after item. One warp group gathers their tiles into a ring, running ahead across items,
and another attends. Its products are those of prefill transposed, so that all its threads share a few queries' work.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels import hardware
from baton.kernels.attention.paged.hopper_tiles import (
    COPIES,
    SHARED,
    allocate_ring,
    release,
    request_tile,
    take,
    tile_slots,
)
from baton.kernels.attention.paged.operands import PagedSequences
from baton.kernels.attention.paged.triton_kernel import Shape, first_visible
from baton.kernels.attention.segments import NO_PEAK, segment_start
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.exact_sum import from_fixed_point, to_fixed_point
from baton.kernels.sizes import next_power_of_2

_SHARED_BYTES = 224 * 1024
_FIELDS = tl.constexpr(8)  # of a task; the list begins with as many places, of which the first counts the tasks


def decode(
    queries: Tensor,
    cache: tuple[Tensor, Tensor],
    sequences: PagedSequences,
    stored: tuple[Tensor, Tensor],
    shape: Shape,
    most_queries: int,
) -> None:
    """Write the states of the segments of every sequence that has at most `most_queries` tokens."""
    count, segments, table = len(sequences.query_starts) - 1, stored[0].shape[1], sequences.block_table
    is_listed = sequences.tasks is not None
    if sequences.tasks is None:
        sequences.tasks = table.new_empty(1 + count * segments, _FIELDS.value)
        places = sequences.rows, sequences.positions, sequences.query_starts
        _list_tasks_kernel[(1,)](*places, sequences.tasks, count, most_queries, shape, max(512, next_power_of_2(count)))
    pairs = max(8, next_power_of_2(most_queries * shape.group))
    room = _SHARED_BYTES // queries.itemsize - pairs * (shape.keys + shape.head_dim)
    stages = room // (shape.keys * shape.head_dim)
    # The kernel reads its tasks before it waits, so it may start early only if an earlier layer listed them.
    _decode_kernel[(min(hardware.multiprocessors(queries.device), count * segments * shape.kv_heads),)](
        queries, *cache, table, table.stride(0), sequences.tasks, *stored, segments, shape, most_queries, pairs, stages,
        maxnreg=184, launch_pdl=is_listed, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_rows", "positions", "query_starts", "count", "most_queries"])
def _list_tasks_kernel(
    table_rows: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    tasks: tl.tensor,
    count: tl.tensor,
    most_queries: tl.tensor,
    SHAPE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sequence = tl.arange(0, LANES)
    token = tl.load(query_starts + sequence, sequence < count, 0)
    query_count = tl.load(query_starts + sequence + 1, sequence < count, 0) - token
    is_decoded = (query_count > 0) & (query_count <= most_queries)
    position, row = tl.load(positions + token, is_decoded, 0), tl.load(table_rows + token, is_decoded, 0)
    length = tl.where(is_decoded, position + query_count, 0)
    longest, listed, segment = tl.max(length), 0, 0
    while segment_start(segment) < longest:
        start = tl.maximum(segment_start(segment), first_visible(position, SHAPE))
        stop = tl.minimum(segment_start(segment + 1), length)
        exists = start < stop
        task = tasks + (listed + tl.cumsum(exists.to(tl.int32))) * _FIELDS
        fields = (row, position, start, stop, token, query_count, sequence, tl.full([LANES], segment, tl.int32))
        for field in tl.static_range(_FIELDS):
            tl.store(task + field, fields[field], exists)
        listed, segment = listed + tl.sum(exists.to(tl.int32)), segment + 1
    tl.store(tasks, listed)


@gluon.jit(do_not_specialize=["block_table", "table_stride", "segments"])
def _decode_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_stride: gl.tensor,
    tasks: gl.tensor,
    parts: gl.tensor,
    totals: gl.tensor,
    segments: gl.tensor,
    SHAPE: gl.constexpr,
    QUERIES: gl.constexpr,
    PAIRS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    items = gl.load(tasks) * SHAPE.kv_heads
    if gl.program_id(0) >= items:
        if gl.program_id(0) == 0:  # a kernel must not end before those ahead of it
            await_inputs(True)
        return
    held = gl.allocate_shared_memory(queries.dtype.element_ty, [PAIRS, SHAPE.head_dim], SHARED)
    shares = gl.allocate_shared_memory(queries.dtype.element_ty, [PAIRS, SHAPE.keys], SHARED)
    ring = allocate_ring(queries.dtype.element_ty, STAGES, 1, SHAPE)
    gl.warp_specialize(
        [
            (_attend, (ring, held, shares, tasks, items, queries, parts, totals, segments, SHAPE, QUERIES)),
            (_gather, (ring, tasks, items, keys, values, block_table, table_stride, SHAPE)),
        ],
        [4],
        [112],
    )


@gluon.jit
def _load_task(
    tasks: gl.tensor, item: gl.tensor, items: gl.tensor, FIRST: gl.constexpr, STOP: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Some fields of an item's task. Items past the last are clamped to it."""
    fields: gl.tuple = ()
    for field in gl.static_range(FIRST, STOP):
        fields += (gl.load(tasks + (1 + gl.minimum(item, items - 1) // SHAPE.kv_heads) * _FIELDS + field),)
    return fields


@gluon.jit
def _gather(
    ring: gl.tuple,
    tasks: gl.tensor,
    items: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_stride: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = SHAPE.keys
    tile, following = 0, _load_task(tasks, gl.program_id(0), items, 0, 4, SHAPE)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        row, position, start, stop = following
        following = _load_task(tasks, item + gl.num_programs(0), items, 0, 4, SHAPE)
        blocks, head = block_table + row.to(gl.int64) * table_stride, item % SHAPE.kv_heads * SHAPE.head_dim
        slots = tile_slots(blocks, start // KEYS * KEYS, start, stop, SHAPE)
        for first in range(start // KEYS * KEYS, stop, KEYS):
            next_slots = tile_slots(blocks, first + KEYS, start, stop, SHAPE)
            if first + KEYS > position:  # only this step's keys are still being written
                await_inputs(True)
            request_tile(ring, (keys + head, values + head), slots, tile, SHAPE)
            slots, tile = next_slots, tile + 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_queries(
    queries: gl.tensor, task: gl.tuple, kv_head: gl.tensor, SHAPE: gl.constexpr, ROWS: gl.constexpr
) -> gl.tensor:
    pairs = gl.arange(0, ROWS, gl.SliceLayout(1, COPIES))[:, None]
    heads = (
        (task[3] + pairs // SHAPE.group).to(gl.int64) * SHAPE.kv_heads + kv_head
    ) * SHAPE.group + pairs % SHAPE.group
    lanes = gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, COPIES))[None, :]
    return gl.load(queries + heads * SHAPE.head_dim + lanes, pairs < task[4] * SHAPE.group, 0.0)


@gluon.jit
def _attend(
    ring: gl.tuple,
    held: gl.shared_memory_descriptor,
    shares: gl.shared_memory_descriptor,
    tasks: gl.tensor,
    items: gl.tensor,
    queries: gl.tensor,
    parts: gl.tensor,
    totals: gl.tensor,
    segments: gl.tensor,
    SHAPE: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:
    """A column is a (token, head) pair. Those past a sequence's last hold anything, and are not written."""
    KEYS: gl.constexpr = SHAPE.keys
    PAIRS: gl.constexpr = held.shape[0]
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAIRS, 16])
    pairs = gl.arange(0, PAIRS, gl.SliceLayout(0, PRODUCTS))
    tile, following = 0, _load_task(tasks, gl.program_id(0), items, 1, _FIELDS, SHAPE)
    await_inputs(True)
    q = _load_queries(queries, following, gl.program_id(0) % SHAPE.kv_heads, SHAPE, PAIRS)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        position, start, stop, _, query_count, sequence, segment = following
        following = _load_task(tasks, item + gl.num_programs(0), items, 1, _FIELDS, SHAPE)
        held.store(q)
        hopper.fence_async_shared()
        gl.thread_barrier()
        q = _load_queries(queries, following, (item + gl.num_programs(0)) % SHAPE.kv_heads, SHAPE, PAIRS)
        peak = gl.full([PAIRS], NO_PEAK, gl.float32, gl.SliceLayout(0, PRODUCTS))
        state = peak, gl.zeros_like(peak), gl.full([SHAPE.head_dim, PAIRS], 0, gl.float32, PRODUCTS)
        first = start // KEYS * KEYS
        while first < stop:  # not `for`: Triton 3.6 drops a loop-carried value that only bounds an inner `for`
            keys = first + gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCTS))[:, None]
            own = position + pairs // SHAPE.group
            seen = keys <= own[None, :]
            if SHAPE.window or SHAPE.skips_first:
                seen &= keys >= first_visible(own, SHAPE)[None, :]
            state = _absorb(state, ring, tile, held, shares, seen, SHAPE)
            first, tile = first + KEYS, tile + 1
        query = (sequence * QUERIES + pairs // SHAPE.group).to(gl.int64)
        places = (
            (query * segments + segment) * SHAPE.kv_heads + item % SHAPE.kv_heads
        ) * SHAPE.group + pairs % SHAPE.group
        real = pairs < query_count * SHAPE.group
        gl.store(totals + 2 * places, state[0], real)
        gl.store(totals + 2 * places + 1, state[1], real)
        lanes = gl.arange(0, SHAPE.head_dim, gl.SliceLayout(1, PRODUCTS))[:, None]
        gl.store(parts + places[None, :] * SHAPE.head_dim + lanes, state[2], real[None, :])


@gluon.jit
def _absorb(
    state: gl.tuple,
    ring: gl.tuple,
    tile: gl.tensor,
    held: gl.shared_memory_descriptor,
    shares: gl.shared_memory_descriptor,
    seen: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """`segments.absorb`, transposed."""
    peak, total, mixed = state
    zeros = gl.full(seen.shape, 0, gl.float32, seen.type.layout)
    scores = hopper.warpgroup_mma(take(ring, 2 * tile), held.permute((1, 0)), zeros, use_acc=False)
    release(ring, 2 * tile, 1)
    scores = gl.where(seen, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 0) * SHAPE.scale)
    weights, decay = gl.exp2(gl.fma(scores, SHAPE.scale, -new_peak[None, :])), gl.exp2(peak - new_peak)
    shares.store(weights.to(shares.dtype).permute((1, 0)))
    values = take(ring, 2 * tile + 1)  # whose fence also covers the store
    gl.thread_barrier()
    mixed = hopper.warpgroup_mma(values.permute((1, 0)), shares.permute((1, 0)), mixed * decay[None, :], is_async=True)
    total = gl.fma(total, decay, from_fixed_point(gl.sum(to_fixed_point(weights), 0)))
    mixed = hopper.warpgroup_mma_wait(0, (mixed,))
    release(ring, 2 * tile + 1, 1)
    return new_peak, total, mixed
