"""The first kernel of `hopper_split`. It weighs tiles, and stores their weights, peaks and totals."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.attention.sparse.hopper_queries import (
    COPY,
    load_apart,
    load_turns,
    logit_scales,
    request_query,
    rotate,
)
from baton.kernels.attention.sparse.hopper_runs import load_run, per_row, unpack_run
from baton.kernels.attention.sparse.hopper_tiles import (
    LEFT,
    LOGITS,
    PER_HEAD,
    ROTATED,
    ROW_FACTOR,
    SHARED,
    TILE,
    WIDTH,
    history_list,
    row_counts,
    tile_slots,
)
from baton.kernels.attention.tile_softmax import weigh
from baton.kernels.dependent_launch import await_inputs

_RUN = gl.constexpr(128)  # channels that are unpacked while the ones before them are multiplied


@gluon.jit
def as_stored(weights: gl.tensor) -> gl.tensor:
    """Reorders a tile's weights so that a thread's lie together, or puts them back."""
    HEADS: gl.constexpr = weights.shape[0]
    return weights.reshape(HEADS, 2, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(HEADS, TILE)


@gluon.constexpr_function
def _stored_layout(heads: int) -> gl.DistributedLinearLayout:
    warps = [[16, 0], [32, 0]] if heads == TILE.value else [[0, 0], [0, 0]]
    registers, lanes = [[0, 1], [0, 2], [0, 4], [0, 32], [8, 0]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [heads, TILE.value])


@gluon.jit
def weight_offsets(heads: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of a tile's stored weights, and their heads."""
    LAYOUT: gl.constexpr = _stored_layout(heads.shape[0])
    heads = gl.convert_layout(heads, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    return heads * TILE + gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))[None, :], heads


@gluon.jit(do_not_specialize=["positions", "table_stride", "sequences", "tiles"])
def weigh_kernel(
    queries: gl.tensor,
    apart: gl.tuple,
    keys: gl.tensor,
    rotary: gl.tensor,
    scale: gl.tensor,
    query_eps: gl.tensor,
    positions: gl.tensor,
    window: gl.tuple,
    window_slots: gl.tensor,
    history: gl.tuple,
    history_slots: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    weights: gl.tensor,
    totals: gl.tensor,
    tiles: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """64 heads of one token, and every so many of its tiles."""
    WINDOW_CODEC: gl.constexpr = SHAPE.window_codec
    HISTORY_CODEC: gl.constexpr = SHAPE.history_codec
    token, first_head = gl.program_id(2).to(gl.int64), gl.program_id(1) * TILE
    query = gl.allocate_shared_memory(gl.bfloat16, [TILE, WIDTH], SHARED)
    runs = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, _RUN], SHARED)
    await_inputs(True)
    position = gl.load(positions + token)
    window_count, history_count, count = row_counts(window_slots, positions, token, SHAPE)
    lists: gl.tuple = ((window_slots + token * SHAPE.window_count, window_count),)
    if history_slots is not None:
        lists += ((history_list(history_slots, table_stride, sequences, token, SHAPE), history_count),)
    if gl.program_id(0) >= count:
        return
    slots = tile_slots(lists, gl.program_id(0), per_row(_RUN), SHAPE)
    request_query(query, queries, token, first_head, SHAPE.heads)
    heads = first_head + gl.arange(0, TILE, PER_HEAD)
    turning: gl.tuple = ()
    if rotary is not None:
        turning = (load_turns(rotary, position, LOGITS),)
    if keys is not None:
        turning += (load_apart(apart, token, heads, SHAPE.heads), keys)
    scales = gl.zeros([TILE], gl.float32, PER_HEAD)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        following = tile_slots(lists, tile + gl.num_programs(0), per_row(_RUN), SHAPE)
        is_first = tile == gl.program_id(0)
        if history_slots is None or tile * TILE < window_count:
            logits, scales = _logits(
                query, runs, turning, scale, query_eps, scales, is_first, window, slots, WINDOW_CODEC
            )
        else:
            logits, scales = _logits(
                query, runs, turning, scale, query_eps, scales, is_first, history, slots, HISTORY_CODEC
            )
        held = gl.convert_layout(slots, gl.SliceLayout(0, LOGITS)) >= 0
        shares, peak, total = weigh(gl.where(held[None, :], logits, -float("inf")), scales)
        own = (token * tiles + tile) * SHAPE.heads
        offsets, owners = weight_offsets(heads)
        shares = gl.convert_layout(as_stored(shares.to(gl.bfloat16)), offsets.type.layout, assert_trivial=True)
        gl.store(weights + own * TILE + offsets, shares, owners < SHAPE.heads)
        gl.store(totals + 2 * (own + heads), peak, heads < SHAPE.heads)
        gl.store(totals + 2 * (own + heads) + 1, total, heads < SHAPE.heads)
        slots = following


@gluon.jit
def _logits(
    query: gl.shared_memory_descriptor,
    runs: gl.shared_memory_descriptor,
    turning: gl.tuple,
    scale: gl.tensor,
    query_eps: gl.tensor,
    scales: gl.tensor,
    is_first: gl.tensor,
    source: gl.tuple,
    slots: gl.tensor,
    CODEC: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A tile's logits, and their scales. The query is prepared while the first tile's rows are in flight."""
    RUNS: gl.constexpr = WIDTH // _RUN
    packed: gl.tuple = ()
    for run in gl.static_range(RUNS):
        packed += (load_run(source, slots, run * _RUN, _RUN, CODEC, run == RUNS - 1),)
    if len(turning) == 3:
        rows = gl.convert_layout(slots, gl.SliceLayout(1, COPY))[:, None]
        channels = gl.arange(0, ROTATED, gl.SliceLayout(0, COPY))[None, :]
        keys = gl.load(turning[2] + rows.to(gl.int64) * ROTATED + channels, rows >= 0, 0.0)
    if is_first:
        async_copy.wait_group(0)
        gl.thread_barrier()
        scales = logit_scales(query, scale, query_eps)
        if len(turning) == 1:
            tail = query.slice(WIDTH - ROTATED, ROTATED, 1)
            tail.store(rotate(tail.load(LOGITS), turning[0], 1.0))
    logits = hopper.warpgroup_mma_init(gl.zeros([TILE, TILE], gl.float32, LOGITS))
    for run in gl.static_range(RUNS):
        rows = unpack_run(packed[run], run * _RUN, CODEC)
        logits = _multiply(query.slice(run * _RUN, _RUN, 1), rows, runs.index(run % 2), logits, run)
    if len(turning) == 3:
        turned = gl.convert_layout(rotate(turning[1], turning[0] * (1 / ROW_FACTOR), 1.0), LEFT, assert_trivial=True)
        logits = _multiply(turned, keys, runs.index(0).slice(0, ROTATED, 1), logits, RUNS)
    return hopper.warpgroup_mma_wait(0, deps=[logits]), scales


@gluon.jit
def _multiply(
    query: gl.tensor, rows: gl.tensor, buffer: gl.shared_memory_descriptor, logits: gl.tensor, RUN: gl.constexpr
) -> gl.tensor:
    if RUN >= 2:
        logits = hopper.warpgroup_mma_wait(1, deps=[logits])
        gl.thread_barrier()
    buffer.store(rows)
    hopper.fence_async_shared()
    gl.thread_barrier()
    return hopper.warpgroup_mma(query, buffer.permute((1, 0)), logits, use_acc=RUN > 0, is_async=True)
