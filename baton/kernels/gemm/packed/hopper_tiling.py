"""Chooses the tiles of `hopper`'s products."""

from typing import NamedTuple

from baton.kernels import hardware
from baton.kernels.gemm.packed.layout import WORDS
from baton.kernels.gemm.packed.operands import FEW_TILES, PackedStack, Routes
from baton.kernels.sizes import cdiv, next_power_of_2

_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1280  # of a multiprocessor, and what each program takes besides its ring
_FOLDED_TOKENS = 2
# By a tile's tokens: its rows, its warps, the columns of a stage, and how many programs share a multiprocessor at most.
_TILES = {8: (64, 4, 512, 4), 16: (64, 4, 256, 4), 32: (64, 4, 128, 4), 64: (128, 8, 128, 2), 128: (128, 4, 128, 2)}


class Tiling(NamedTuple):
    tokens: int
    rows: int
    warps: int
    slabs: int  # steps to a stage
    stages: int
    # The splits of K are shared out in one of these ways, and the other two are 1.
    in_turn: int = 1
    apart: int = 1
    folded: int = 1


def tile_tokens(load: float) -> int:
    """`load` is the rows that a matrix may meet."""
    return next((tokens for tokens in _TILES if load <= tokens), max(_TILES))


def tiling(tokens: int, stack: PackedStack, routes: Routes) -> Tiling:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    tokens, splits, encoding = next_power_of_2(tokens), stack.splits if routes.tiles is None else 1, stack.encoding
    count = routes.tile_pairs or tile_tokens(tokens)
    rows, warps, columns, crowd = _TILES[count]
    step_bytes = rows * 4 * (WORDS.value + max(encoding.scale_words, 1)) + count * encoding.step * 2
    tiles = cdiv(stack.rows, rows) * (cdiv(tokens, count) if routes.tiles is None else len(routes.tiles))
    folded = splits if tokens <= _FOLDED_TOKENS else 1
    apart = splits // folded if tiles <= FEW_TILES else 1
    in_turn = splits // (folded * apart)
    # Programs that start early crowd on to the multiprocessors that are free first, unless their rings fill those.
    if routes.order is None:
        crowd = min(crowd, cdiv(tiles * folded * apart, hardware.multiprocessors(stack.codes.device)))
    room = (_SHARED_BYTES // crowd - _RESERVED_BYTES) // step_bytes
    split_steps = cdiv(stack.codes.shape[1], splits)
    padding = split_steps // 16 if in_turn == 1 else 0  # steps by which a split's last stage may run over
    slabs = max(1, min(4, columns // encoding.step))
    while slabs > 1 and (2 * slabs > room or -split_steps % slabs > padding):
        slabs //= 2
    return Tiling(count // folded, rows // folded, warps, slabs, max(2, room // slabs), in_turn, apart, folded)
