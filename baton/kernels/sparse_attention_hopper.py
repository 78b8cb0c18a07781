"""`sparse_attention` in Gluon, for Hopper GPUs, bfloat16 and packed 512-wide rows.

A program owns 64 heads of one token. While the tensor cores work on one tile of 64 rows in shared memory, its warps
fetch the next tile and unpack it into a second buffer. Unpacked rows are 2^-8 of their value: that lets one product
apply both a block's scale and the change of exponent bias.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from baton.kernels.hopper import unpack_fp4, unpack_fp8

WIDTH = gl.constexpr(512)
ROTATED = gl.constexpr(64)
TILE = gl.constexpr(64)  # both rows and heads
WARPS = 8

_LOG2_E = gl.constexpr(math.log2(math.e))
_ROW_FACTOR = gl.constexpr(256.0)
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_SHARED_LIST = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))


def _words_layout(words: int) -> gl.DistributedLinearLayout:
    """[row, segment of 32 channels, word]. A warp loads whole cache lines, and its stores meet no bank conflict."""
    within = [[0, 0, 1 << bit] for bit in range(words.bit_length() - 1)]
    return gl.DistributedLinearLayout(
        reg_bases=[*within, [0, 8, 0], [32, 0, 0]],
        lane_bases=[[0, 1, 0], [1, 0, 0], [2, 0, 0], [0, 2, 0], [0, 4, 0]],
        warp_bases=[[4, 0, 0], [8, 0, 0], [16, 0, 0]],
        block_bases=[],
        shape=[64, 16, words],
    )


_FP4_WORDS = gl.constexpr(_words_layout(4))
_FP8_WORDS = gl.constexpr(_words_layout(8))


@gluon.jit(do_not_specialize=["positions", "split_tiles"])
def attend_kernel(
    queries: gl.tensor,
    sinks: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    parts: gl.tensor,
    log_sums: gl.tensor,
    split_tiles: gl.tensor,
    window_values: gl.tensor,
    window_scales: gl.tensor,
    window_slots: gl.tensor,
    history_values: gl.tensor,
    history_scales: gl.tensor,
    history_slots: gl.tensor,
    HEADS: gl.constexpr,
    WINDOW_COUNT: gl.constexpr,
    HISTORY_COUNT: gl.constexpr,
    LIST_TILES: gl.constexpr,
) -> None:
    WINDOW_TILES: gl.constexpr = (WINDOW_COUNT + TILE - 1) // TILE
    TILES: gl.constexpr = WINDOW_TILES + (HISTORY_COUNT + TILE - 1) // TILE
    token, split, first_head = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.program_id(2) * TILE
    first = split * split_tiles
    stop = gl.minimum(first + split_tiles, TILES)
    query = gl.allocate_shared_memory(gl.bfloat16, [TILE, WIDTH], _SHARED)
    buffers = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, WIDTH], _SHARED)
    weights = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], _SHARED)
    flat_list = gl.allocate_shared_memory(gl.int32, [LIST_TILES * TILE], _SHARED_LIST)
    slots = flat_list._reinterpret(gl.int32, [LIST_TILES, TILE], _SHARED_LIST)

    entries = gl.arange(0, LIST_TILES * TILE, gl.BlockedLayout([1], [32], [8], [0]))
    listed = gl.load(window_slots + token * WINDOW_COUNT + entries, entries < WINDOW_COUNT, -1)
    if history_slots is not None:
        entries -= WINDOW_TILES * TILE
        inside = (entries >= 0) & (entries < HISTORY_COUNT)
        listed = gl.maximum(listed, gl.load(history_slots + token * HISTORY_COUNT + entries, inside, -1))
    turns = rotary + gl.load(positions + token).to(gl.int64) * ROTATED + _columns(ROTATED)
    head_starts = gl.arange(0, TILE, gl.SliceLayout(1, _COPY))[:, None] * WIDTH
    queries += (token * HEADS + first_head) * WIDTH
    query_tail = gl.load(queries + head_starts + (WIDTH - ROTATED) + _columns(ROTATED))
    async_copy.async_copy_global_to_shared(query, queries + head_starts + _columns(WIDTH))
    async_copy.commit_group()
    flat_list.store(listed)
    gl.thread_barrier()

    # The first split starts from the sink. A finite floor keeps a split without rows free of NaN.
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _LOGITS))
    sink = gl.where(split == 0, gl.load(sinks + heads) * _LOG2_E, -1e30)
    query_turns = gl.load(turns)
    if history_slots is None or first < WINDOW_TILES:
        _unpack(_fetch(window_values, window_scales, slots.index(first), 8), buffers.index(first % 2), 8)
    else:
        _unpack(_fetch(history_values, history_scales, slots.index(first), 4), buffers.index(first % 2), 4)
    async_copy.wait_group(0)
    gl.thread_barrier()
    query.slice(WIDTH - ROTATED, ROTATED, 1).store(_rotate(query_tail, query_turns, 1.0))

    totals = _partial_sums(gl.zeros([TILE, TILE], gl.float32, _LOGITS))
    state = sink, totals, gl.zeros([TILE, WIDTH], gl.float32, _OUTPUT)
    shared = query, buffers, weights, slots
    for tile in range(first, gl.minimum(stop, WINDOW_TILES) - 1):
        state = _absorb(state, shared, tile, window_values, window_scales, 8)
    if history_slots is not None:
        for tile in range(gl.maximum(first, WINDOW_TILES - 1), stop - 1):
            state = _absorb(state, shared, tile, history_values, history_scales, 4)
    peak, totals, output = _absorb(state, shared, stop - 1, None, None, 0)

    output_turns = gl.load(turns)
    total = gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, _LOGITS))
    total = gl.maximum(total + gl.where(split == 0, gl.exp2(sink - peak), 0.0), 1e-30)
    query.store((output * _per_output_row(_ROW_FACTOR / total)).to(gl.bfloat16))
    gl.thread_barrier()
    part = token * gl.num_programs(1) + split
    parts += (part * HEADS + first_head) * WIDTH
    for start in gl.static_range(0, WIDTH, ROTATED):
        piece = query.slice(start, ROTATED, 1).load(_COPY)
        if log_sums is None and start == WIDTH - ROTATED:
            piece = _rotate(piece, output_turns, -1.0)
        gl.store(parts + head_starts + start + _columns(ROTATED), piece)
    if log_sums is not None:
        gl.store(log_sums + part * HEADS + heads, peak + gl.log2(total))


@gluon.jit
def _absorb(
    state: gl.tuple,
    shared: gl.tuple,
    tile: gl.tensor,
    next_values: gl.tensor,
    next_scales: gl.tensor,
    NEXT_BITS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One step of the running softmax, in base 2, overlapped with the unpacking of the next tile."""
    peak, totals, output = state
    query, buffers, weights, slots = shared
    rows = buffers.index(tile % 2)
    fence_async_shared()
    if NEXT_BITS:  # ahead of the barrier, or the assembler would put these loads off until after the product
        packed = _fetch(next_values, next_scales, slots.index(tile + 1), NEXT_BITS)
    gl.thread_barrier()
    held = slots.index(tile).load(gl.SliceLayout(0, _LOGITS)) >= 0
    logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
    logits = warpgroup_mma(query, rows.permute((1, 0)), logits, use_acc=False, is_async=True)
    logits = warpgroup_mma_wait(0, deps=[logits])
    logits = gl.where(held[None, :], logits * (_LOG2_E * _ROW_FACTOR * WIDTH**-0.5), -float("inf"))
    new_peak = gl.maximum(peak, gl.max(logits, 1))
    decay, shares = gl.exp2(peak - new_peak), gl.exp2(logits - new_peak[:, None])
    weights.store(shares.to(gl.bfloat16))
    output *= _per_output_row(decay)
    fence_async_shared()
    gl.thread_barrier()
    output = warpgroup_mma(weights, rows, output, is_async=True)
    totals = totals * gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))[:, None] + _partial_sums(shares)
    if NEXT_BITS:
        _unpack(packed, buffers.index((tile + 1) % 2), NEXT_BITS)
    return new_peak, totals, warpgroup_mma_wait(0, deps=[output])


@gluon.jit
def _fetch(
    values: gl.tensor, scales: gl.tensor, slots: gl.shared_memory_descriptor, BITS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A tile's packed words, and each segment's scale bytes: one for FP8, two for FP4. Absent rows are zeros."""
    WORDS: gl.constexpr = _FP8_WORDS if BITS == 8 else _FP4_WORDS
    SEGMENTS: gl.constexpr = gl.SliceLayout(2, WORDS)
    row_slots = slots.load(gl.SliceLayout(1, SEGMENTS))[:, None]
    segments = (row_slots.to(gl.int64) * 16 + gl.arange(0, 16, gl.SliceLayout(0, SEGMENTS))[None, :])[:, :, None]
    held = (row_slots >= 0)[:, :, None]
    words = gl.load(values.to(gl.pointer_type(gl.int32)) + segments * BITS + _words(WORDS, BITS), held, 0)
    if BITS == 4:
        scales = scales.to(gl.pointer_type(gl.uint16))
    return words, gl.load(scales + segments, held, 0)


@gluon.jit
def _unpack(packed: gl.tuple, buffer: gl.shared_memory_descriptor, BITS: gl.constexpr) -> None:
    words, scales = packed
    scales = scales.to(gl.int32)
    if BITS == 8:
        rows = unpack_fp8(words, gl.minimum(scales + 112, 254) << 7)
    else:
        codes = gl.where(_words(_FP4_WORDS, 4) < 2, scales & 0x7F, scales >> 8)
        factors = (codes << 20).to(gl.float32, bitcast=True) * 2.0**120 * 2.0**118
        rows = unpack_fp4(words, factors.to(gl.int32, bitcast=True) >> 16)
    buffer.store(gl.reshape(rows, [TILE, WIDTH]))


@gluon.jit
def _rotate(tail: gl.tensor, turns: gl.tensor, DIRECTION: gl.constexpr) -> gl.tensor:
    turns, tail = gl.broadcast(turns, tail.to(gl.float32))
    cos, sin = gl.split(gl.reshape(turns, [TILE, ROTATED // 2, 2]))
    first, second = gl.split(gl.reshape(tail, [TILE, ROTATED // 2, 2]))
    sin *= DIRECTION
    rotated = gl.reshape(gl.join(first * cos - second * sin, first * sin + second * cos), [TILE, ROTATED])
    return gl.convert_layout(rotated.to(gl.bfloat16), _COPY, assert_trivial=True)


@gluon.jit
def _partial_sums(shares: gl.tensor) -> gl.tensor:
    """Row sums for each warp group's half of the columns, which need no exchange between the groups."""
    return gl.sum(gl.reshape(shares, [TILE, 2, TILE // 2]), 2)


@gluon.jit
def _per_output_row(factors: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, _OUTPUT), assert_trivial=True)[:, None]


@gluon.jit
def _columns(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, _COPY))[None, :]


@gluon.jit
def _words(LAYOUT: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
