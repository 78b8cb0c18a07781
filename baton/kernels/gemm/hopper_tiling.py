"""Chooses the tiles of `hopper`'s products."""

import functools
from typing import NamedTuple

from baton.kernels.sizes import cdiv, next_power_of_2

ROW_BYTES = 128  # a stage is made of slabs this deep
MOST_TOKENS = 256  # of a tile
_SHARED_BYTES = 226 * 1024
_FEW_TOKENS_SHARED_BYTES = 184 * 1024  # the rest lets the next small kernel start, and fetch what it needs
_STAGE_BYTES = 20 * 1024  # with smaller stages, barriers take longer than products
_TILES = [(count, 64) for count in (8, 16, 32, 64, 128)] + [(count, 128) for count in (64, 128, 192, MOST_TOKENS)]


class Tiling(NamedTuple):
    tokens: int
    channels: int  # that a product takes
    rows: int  # of the matrix; fewer than `channels` if that spreads it over more multiprocessors
    slabs: int  # to a stage
    stages: int

    @property
    def runs(self) -> tuple[int, ...]:
        """A tensor's sides are powers of two, so other counts of tokens take two products."""
        head = 1 << (self.tokens.bit_length() - 1)
        return (head, self.tokens - head) if head < self.tokens else (head,)


@functools.cache
def covered_tokens(tokens: int) -> int:
    """How far the tiles of so many tokens can reach."""
    return max(cdiv(tokens, count) * count for count, _ in _TILES if count <= _rounded(tokens))


def _rounded(tokens: int) -> int:
    return max(8, next_power_of_2(tokens)) if tokens <= 128 or tokens > 4096 else cdiv(tokens, 64) * 64


def tilings_near(tokens: int, *sizes: int) -> set[Tiling]:
    """Those of all the counts of tokens that have the same next power of two. `sizes` are `tiling`'s others."""
    most = next_power_of_2(tokens)
    return {tiling(count, *sizes) for count in range(most, most // 2, -64)}


def tiling(
    tokens: int,
    groups: int,
    width: int,
    depth: int,
    row_unit: int,
    out_bytes: int,
    room: int,
    most_tokens: int = MOST_TOKENS,
) -> Tiling:
    """`depth` is in bytes, a tile's rows are a multiple of `row_unit`, and `room` counts multiprocessors."""
    return _tiling(_rounded(tokens), groups, width, depth, row_unit, out_bytes, room, most_tokens)


@functools.cache
def _tiling(
    tokens: int, groups: int, width: int, depth: int, row_unit: int, out_bytes: int, room: int, most_tokens: int
) -> Tiling:
    def rounds(count: int, rows: int) -> int:
        return cdiv(cdiv(tokens, count) * cdiv(width, rows) * groups, room)

    def rows_of(count: int, channels: int) -> int:
        """Programs that start early crowd into a few clusters and exhaust their bandwidth, unless all are used."""
        even = (each for each in range(row_unit, channels, row_unit) if channels == 64 and width % each == 0)
        return next((each for each in even if rounds(count, each) == rounds(count, channels)), channels)

    def cycles(tile: tuple[int, int]) -> float:
        """For one slab. A multiprocessor is bound by its products, or by the 56 bytes a cycle that it can load."""
        products = tile[0] * tile[1] / 32 + 40 * tile[0].bit_count()
        return rounds(*tile) * max(products, (tile[0] + next_power_of_2(rows_of(*tile))) * ROW_BYTES / 56)

    count, channels = min((tile for tile in _TILES if tile[0] <= min(tokens, most_tokens)), key=cycles)
    rows = rows_of(count, channels)
    slab_bytes = (count + next_power_of_2(rows)) * ROW_BYTES
    slabs = min(next_power_of_2(cdiv(_STAGE_BYTES, slab_bytes) + 1) // 2, 8, next_power_of_2(depth // ROW_BYTES))
    shared = _FEW_TOKENS_SHARED_BYTES if count <= 16 else _SHARED_BYTES
    shared -= (channels - next_power_of_2(rows)) * ROW_BYTES  # what the last product reads past its slab
    shared -= min(channels * count * out_bytes, 16384 if out_bytes == 4 else 4096)  # what Triton takes to transpose
    return Tiling(count, channels, rows, slabs, shared // (slabs * slab_bytes))
