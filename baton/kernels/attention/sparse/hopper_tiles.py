"""What the warp groups of `hopper` share: their pieces of work, and a ring of two tiles of rows.

Unpacked rows are 2^-8 of their value: that lets one product apply both a block's scale and the change of exponent bias.
It limits an FP4 block's values to 3,072 and an FP8 block's to 1.4e7, far above those of normalised rows.
Where a format has a bfloat16 tail, it is copied as it is, and then every row's last 64 channels are at full size.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WIDTH = gl.constexpr(512)
ROTATED = gl.constexpr(64)
TILE = gl.constexpr(64)  # both rows and heads
ROW_FACTOR = gl.constexpr(256.0)
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


class Ring(NamedTuple):
    """A program's nth tile, counted across its items, is its turn n and lies in stage n % 2."""

    rows: gl.shared_memory_descriptor
    masks: gl.shared_memory_descriptor  # by stage: minus infinity for an absent row, or else zero
    weights: gl.shared_memory_descriptor  # one buffer or, where a tile's keys lie in it first, one a stage
    decays: gl.shared_memory_descriptor  # what each head's output is multiplied by before the tile is added
    norms: gl.shared_memory_descriptor  # and after an item's last
    filled: gl.shared_memory_descriptor  # barriers by stage: the rows are unpacked
    scored: gl.shared_memory_descriptor  # barrier: weights and decays are written
    added: gl.shared_memory_descriptor  # barrier: they have been used
    drained: gl.shared_memory_descriptor  # barriers by stage: it may be filled again


class Work(NamedTuple):
    """An item is 64 heads of one token, over one split of its tiles. Programs take items in turn."""

    items: gl.tensor
    splits: gl.tensor
    positions: gl.tensor
    window_slots: gl.tensor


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
def place(work: Work, item: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """An item's token, its split and its first head."""
    HEAD_TILES: gl.constexpr = (SHAPE.heads + TILE - 1) // TILE
    part = item // HEAD_TILES
    return (part // work.splits).to(gl.int64), part % work.splits, item % HEAD_TILES * TILE


@gluon.jit
def span(work: Work, token: gl.tensor, split: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A split's first tile and its end, then the token's window rows, history rows and tiles. No split is empty."""
    window_count, history_count = SHAPE.window_count, SHAPE.history_count
    if SHAPE.ended_lanes:
        WARPS: gl.constexpr = gl.num_warps()
        lanes = gl.arange(0, SHAPE.ended_lanes, in_every_warp(WARPS, 1))
        listed = gl.load(work.window_slots + token * SHAPE.window_count + lanes, lanes < window_count, -1)
        window_count = gl.min(gl.where(listed < 0, lanes, window_count), 0)
    if SHAPE.causal:
        window_count = gl.minimum(gl.load(work.positions + token) + 1, window_count)
    if SHAPE.paged is not None:
        history_count = (gl.load(work.positions + token) + 1) // SHAPE.paged[1]
    tiles = gl.cdiv(window_count, TILE) + gl.cdiv(history_count, TILE)
    share = gl.cdiv(tiles, work.splits)
    first = split * share
    return first, gl.maximum(gl.minimum(first + share, tiles), first + 1), window_count, history_count, tiles


@gluon.constexpr_function
def in_every_warp(warps: int, adjacent: int) -> gl.SliceLayout:
    """A vector of which each warp holds a copy, so that reducing it takes no barrier."""
    return gl.SliceLayout(0, gl.BlockedLayout([1, adjacent], [1, 32], [warps, 1], [1, 0]))
