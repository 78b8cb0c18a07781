"""What the Hopper kernels share: their operands, and the tiles of 64 rows that a token's lists make.

Unpacked rows are 2^-8 of their value: that lets one product apply both a block's scale and the change of exponent bias.
It limits an FP4 block's values to 3,072 and an FP8 block's to 1.4e7, far above those of normalised rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WIDTH = gl.constexpr(512)
ROTATED = gl.constexpr(64)
TILE = gl.constexpr(64)  # both rows and heads
ROW_FACTOR = gl.constexpr(256.0)
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, LOGITS.value, 2))
PER_HEAD = gl.constexpr(gl.SliceLayout(1, LOGITS.value))


class Shape(NamedTuple):
    heads: int
    window_codec: tuple[int, ...]
    history_codec: tuple[int, ...]
    window_count: int
    history_count: int  # of a list
    paged: tuple[int, int, int, int] | None  # `Paged.layout`
    ended_lanes: int  # if the window's list is `ended`, its length as a power of two
    causal: bool  # a token at position p reads only the first p + 1 entries of the window's list
    has_full_tails: bool  # either format has a bfloat16 tail


@gluon.jit
def row_counts(
    window_slots: gl.tensor, positions: gl.tensor, token: gl.tensor, SHAPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A token's window rows, its history rows, and its tiles, of which it has at least one."""
    window_count, history_count = SHAPE.window_count, SHAPE.history_count
    if SHAPE.ended_lanes:
        WARPS: gl.constexpr = gl.num_warps()
        lanes = gl.arange(0, SHAPE.ended_lanes, in_every_warp(WARPS, 1))
        listed = gl.load(window_slots + token * SHAPE.window_count + lanes, lanes < window_count, -1)
        window_count = gl.min(gl.where(listed < 0, lanes, window_count), 0)
    if SHAPE.causal:
        window_count = gl.minimum(gl.load(positions + token) + 1, window_count)
    if SHAPE.paged is not None:
        history_count = (gl.load(positions + token) + 1) // SHAPE.paged[1]
    window_count = gl.maximum(window_count, 1)
    return window_count, history_count, gl.cdiv(window_count, TILE) + gl.cdiv(history_count, TILE)


@gluon.jit
def history_list(
    slots: gl.tensor, table_stride: gl.tensor, sequences: gl.tensor, token: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """A token's list or, with `SHAPE.paged`, its row of a block table."""
    start = token * SHAPE.history_count if sequences is None else gl.load(sequences + token).to(gl.int64) * table_stride
    return slots + start


@gluon.jit
def list_slots(listed: gl.tensor, count: gl.tensor, entries: gl.tensor, PAGED: gl.constexpr) -> gl.tensor:
    if PAGED is None:
        slots = gl.load(listed + entries, entries < count, -1)
    else:
        seen, indices = (entries >= PAGED[3]) & (entries < count), (entries + 1) * PAGED[2] - 1
        slots = gl.where(seen, gl.load(listed + indices // PAGED[0], seen, 0) * PAGED[0] + indices % PAGED[0], -1)
    return slots


@gluon.jit
def tile_slots(lists: gl.tuple, tile: gl.tensor, LAYOUT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """`lists` has a (list, count) for the window and for any history, whose tiles follow the window's."""
    PAGED: gl.constexpr = SHAPE.paged
    entries = tile * TILE + gl.arange(0, TILE, LAYOUT)
    window, window_count = lists[0]
    if len(lists) == 1:
        slots = list_slots(window, window_count, entries, None)
    else:
        history, history_count = lists[1]
        later = entries - gl.cdiv(window_count, TILE) * TILE
        if PAGED is None:  # one load, so that nothing waits for it here
            is_recent = tile * TILE < window_count
            listed, count = gl.where(is_recent, window, history), gl.where(is_recent, window_count, history_count)
            slots = list_slots(listed, count, gl.where(is_recent, entries, later), None)
        else:
            recent = list_slots(window, window_count, entries, None)
            slots = gl.maximum(recent, list_slots(history, history_count, later, PAGED))
    return slots


@gluon.constexpr_function
def row_words(codec: tuple[int, ...]) -> int:
    return (WIDTH.value - codec[4]) * codec[0] // 32 + codec[4] // 2


@gluon.constexpr_function
def scale_words(codec: tuple[int, ...]) -> int:
    return WIDTH.value // codec[1] // (1 if codec[3] else 4)


@gluon.constexpr_function
def in_every_warp(warps: int, adjacent: int) -> gl.SliceLayout:
    """A vector of which each warp holds a copy, so that reducing it takes no barrier."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, adjacent], [1, 32], [warps, 1], [1, 0]))
