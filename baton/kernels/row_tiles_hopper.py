"""What the Gluon attention kernels share, for Hopper GPUs, bfloat16 and packed 512-wide rows.

A program owns 64 heads of one token. While the tensor cores work on one tile of 64 rows in shared memory, its warps
fetch the next tile and unpack it into a second buffer. Unpacked rows are 2^-8 of their value: that lets one product
apply both a block's scale and the change of exponent bias.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from baton.kernels.hopper import unpack_fp4, unpack_fp8

WIDTH = gl.constexpr(512)
ROTATED = gl.constexpr(64)
TILE = gl.constexpr(64)  # both rows and heads

LOG2_E = gl.constexpr(math.log2(math.e))
ROW_FACTOR = gl.constexpr(256.0)
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
SHARED_LIST = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))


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


@gluon.jit
def absorb(
    state: gl.tuple,
    shared: gl.tuple,
    tile: gl.tensor,
    next_values: gl.tensor,
    next_scales: gl.tensor,
    NEXT_CODEC: gl.constexpr,
    scale: gl.tensor,
    apart: gl.tuple,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One step of the running softmax, in base 2, overlapped with the unpacking of the next tile.

    `apart`, if given, adds a product of channels that are keys but not values: (queries, this tile's keys, all keys).
    """
    peak, totals, output = state
    query, buffers, weights, slots = shared
    rows = buffers.index(tile % 2)
    fence_async_shared()
    if next_values is not None:  # ahead of the barrier, or the assembler would put these loads off past the product
        packed = fetch(next_values, next_scales, slots.index(tile + 1), NEXT_CODEC)
        if apart is not None:
            next_keys = fetch_plain(apart[2], slots.index(tile + 1), ROTATED)
    gl.thread_barrier()
    held = slots.index(tile).load(gl.SliceLayout(0, LOGITS)) >= 0
    logits = gl.zeros([TILE, TILE], gl.float32, LOGITS)
    logits = warpgroup_mma(query, rows.permute((1, 0)), logits, use_acc=False, is_async=True)
    if apart is not None:
        logits = warpgroup_mma(apart[0], apart[1].permute((1, 0)), logits, is_async=True)
    logits = warpgroup_mma_wait(0, deps=[logits])
    logits = gl.where(held[None, :], logits * scale, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(logits, 1))
    decay, shares = gl.exp2(peak - new_peak), gl.exp2(logits - new_peak[:, None])
    weights.store(shares.to(gl.bfloat16))
    output *= per_output_row(decay)
    fence_async_shared()
    gl.thread_barrier()
    output = warpgroup_mma(weights, rows, output, is_async=True)
    totals = totals * gl.convert_layout(decay, gl.SliceLayout(1, totals.type.layout))[:, None] + partial_sums(shares)
    if next_values is not None:
        unpack(packed, buffers.index((tile + 1) % 2), NEXT_CODEC)
        if apart is not None:  # every warp is past its logits, so one buffer is enough
            store_plain(next_keys, apart[1])
    return new_peak, totals, warpgroup_mma_wait(0, deps=[output])


@gluon.jit
def fetch(values: gl.tensor, scales: gl.tensor, slots: gl.shared_memory_descriptor, CODEC: gl.constexpr) -> gl.tuple:
    """A tile's packed words, each segment's scales, and any bfloat16 tail. Absent rows are zeros."""
    BITS: gl.constexpr = CODEC[0]
    WORDS: gl.constexpr = _FP8_WORDS if BITS == 8 else _FP4_WORDS
    SEGMENTS: gl.constexpr = gl.SliceLayout(2, WORDS)
    row_slots = slots.load(gl.SliceLayout(1, SEGMENTS))[:, None]
    segments = (row_slots.to(gl.int64) * 16 + gl.arange(0, 16, gl.SliceLayout(0, SEGMENTS))[None, :])[:, :, None]
    held = (row_slots >= 0)[:, :, None]
    starts = segments
    if CODEC[4]:
        # The tail takes four segments' bytes in place of two. What is unpacked of the first two is overwritten.
        starts, segments = segments + 2 * row_slots.to(gl.int64)[:, :, None], segments >> 1
    words = gl.load(values.to(gl.pointer_type(gl.int32)) + starts * BITS + _words(WORDS, BITS), held, 0)
    if CODEC[3]:
        scales, segments = scales.to(gl.pointer_type(gl.int32)), segments >> 2
    elif not CODEC[2]:
        scales = scales.to(gl.pointer_type(gl.uint16))
    scale_words = gl.load(scales + segments, held, 0)
    tails = values.to(gl.pointer_type(gl.bfloat16)) + (WIDTH - ROTATED) // 2
    return (words, scale_words, fetch_plain(tails, slots, (WIDTH + ROTATED) // 2)) if CODEC[4] else (words, scale_words)


@gluon.jit
def unpack(packed: gl.tuple, buffer: gl.shared_memory_descriptor, CODEC: gl.constexpr) -> None:
    words, scales = packed[0], packed[1].to(gl.int32)
    if CODEC[3]:
        scales >>= 23
    if CODEC[0] == 8:
        rows = unpack_fp8(words, gl.minimum(scales + 112, 254) << 7)
    elif CODEC[2]:
        rows = unpack_fp4(words, gl.minimum(scales + 118, 254) << 7)
    else:
        codes = gl.where(_words(_FP4_WORDS, 4) < 2, scales & 0x7F, scales >> 8)
        factors = (codes << 20).to(gl.float32, bitcast=True) * 2.0**120 * 2.0**118
        rows = unpack_fp4(words, factors.to(gl.int32, bitcast=True) >> 16)
    buffer.store(gl.reshape(rows, [TILE, WIDTH]))
    if CODEC[4]:
        gl.thread_barrier()
        store_plain(packed[2], buffer.slice(WIDTH - ROTATED, ROTATED, 1))


@gluon.jit
def fetch_plain(values: gl.tensor, slots: gl.shared_memory_descriptor, STRIDE: gl.constexpr) -> gl.tensor:
    """A tile's rotated channels, from bfloat16 rows that lie STRIDE apart."""
    row_slots = slots.load(gl.SliceLayout(1, COPY))[:, None]
    return gl.load(values + row_slots.to(gl.int64) * STRIDE + columns(ROTATED), row_slots >= 0, 0.0)


@gluon.jit
def store_plain(rows: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    buffer.store((rows.to(gl.float32) * (1 / ROW_FACTOR)).to(gl.bfloat16))


@gluon.jit
def rotate(tail: gl.tensor, turns: gl.tensor, DIRECTION: gl.constexpr) -> gl.tensor:
    turns, tail = gl.broadcast(turns, tail.to(gl.float32))
    cos, sin = gl.split(gl.reshape(turns, [TILE, ROTATED // 2, 2]))
    first, second = gl.split(gl.reshape(tail, [TILE, ROTATED // 2, 2]))
    sin *= DIRECTION
    rotated = gl.reshape(gl.join(first * cos - second * sin, first * sin + second * cos), [TILE, ROTATED])
    return gl.convert_layout(rotated.to(gl.bfloat16), COPY, assert_trivial=True)


@gluon.jit
def partial_sums(shares: gl.tensor) -> gl.tensor:
    """Row sums for each warp group's half of the columns, which need no exchange between the groups."""
    return gl.sum(gl.reshape(shares, [TILE, 2, TILE // 2]), 2)


@gluon.jit
def per_output_row(factors: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, OUTPUT), assert_trivial=True)[:, None]


@gluon.jit
def columns(COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, COPY))[None, :]


@gluon.jit
def _words(LAYOUT: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
