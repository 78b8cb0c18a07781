"""The Hopper kernels for steps of few tokens. They give the bits of `hopper_stream`: see `tile_softmax`.

One weighs a token's tiles side by side. The other adds them in order, split by channels. It unpacks its channels of
the rows for itself, while the first is still running.
"""

from typing import Any

import torch
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.attention.sparse.hopper_add import Adding, add_kernel
from baton.kernels.attention.sparse.hopper_tiles import TILE, WIDTH, Shape
from baton.kernels.attention.sparse.hopper_weigh import weigh_kernel
from baton.kernels.sizes import cdiv

_FEW_HEADS = 16  # the fewest rows of a product


def suits(queries: Tensor, shape: Shape) -> bool:
    """Every row is unpacked twice, which pays only while `hopper_stream` would leave most multiprocessors idle."""
    splits = 2 if shape.heads <= _FEW_HEADS and not shape.has_full_tails else 4
    return 0 < len(queries) * cdiv(shape.heads, TILE.value) * splits <= hardware.multiprocessors(queries.device)


def _adding(outputs: Tensor, shape: Shape) -> Adding:
    """The smallest shares that leave no more programs than multiprocessors, or else wide ones."""
    tokens, room = len(outputs), hardware.multiprocessors(outputs.device)
    most_heads = _FEW_HEADS if shape.heads <= _FEW_HEADS else TILE.value

    def programs(heads: int, channels: int) -> int:
        return tokens * cdiv(shape.heads, heads) * WIDTH.value // channels

    is_long = shape.window_count + shape.history_count > 16 * TILE.value
    for heads in (_FEW_HEADS, most_heads):
        if programs(heads, 32) <= room:
            return Adding(heads, 32, 32, 8, 8) if is_long else Adding(heads, 32, 10, 8, 5)
    if programs(most_heads, 64) <= 2 * room:
        return Adding(most_heads, 64, 10, 8, 5)
    return Adding(most_heads, 128, 5, 3, 5)


def attend(
    query: tuple[Any, ...], lists: tuple[Any, ...], sinks: Tensor | None, outputs: Tensor, tiles: int, shape: Shape
) -> None:
    tokens, heads, _ = outputs.shape
    head_tiles, adding = cdiv(heads, TILE.value), _adding(outputs, shape)
    weights = outputs.new_empty(tokens, tiles, heads, TILE.value)
    totals = outputs.new_empty(tokens, tiles, heads, 2, dtype=torch.float32)
    room = 2 * hardware.multiprocessors(outputs.device) // (tokens * head_tiles)  # two programs fit each
    weigh_kernel[min(tiles, room), head_tiles, tokens](
        *query, *lists, weights, totals, tiles, shape, launch_pdl=True, enable_fp_fusion=False
    )
    _, apart, _, rotary, _, _ = query
    add_kernel[WIDTH.value // adding.channels, cdiv(heads, adding.heads), tokens](
        *lists, weights, totals, tiles, sinks, None if apart else rotary, outputs, shape, adding,
        launch_pdl=True, enable_fp_fusion=False,
    )  # fmt: skip
