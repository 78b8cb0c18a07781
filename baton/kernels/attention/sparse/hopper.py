"""`sparse_attention`, and `latent_attention` over lists, in Gluon: for Hopper, bfloat16 and packed 512-wide rows."""

import torch
from torch import Tensor

from baton.kernels.attention.attended_rows import Listed, Paged, history_operands
from baton.kernels.attention.segments import LOG2_E
from baton.kernels.attention.sparse import hopper_split, hopper_stream
from baton.kernels.attention.sparse.hopper_outputs import GROUP_HEADS
from baton.kernels.attention.sparse.hopper_tiles import TILE, Shape
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.sizes import cdiv, next_power_of_2


def attend(
    queries: Tensor,
    rotary: Tensor | None,
    positions: Tensor,
    scale: float,
    window: Listed,
    history: Listed | Paged | None,
    *,
    sinks: Tensor | None = None,
    query_eps: float | None = None,
    apart: tuple[Tensor, Tensor] | None = None,
    groups: int = 0,
) -> Rows:
    """The outputs [T, heads * width]. With `groups`, they are quantised if the kernel can do that.

    Latent attention gives its list as the window, and its rotated queries and keys `apart`. If it rotates nothing, it
    gives no `rotary` either.
    """
    turning, keys = ((), None) if apart is None else ((apart[0], *apart[0].stride()[:2]), apart[1])
    _, _, *history_slots, history_count, paged = history_operands(history)
    recent, older = window.rows, (history or window).rows
    query = queries, turning, keys, rotary, scale * LOG2_E.value, query_eps
    lists = positions, (recent.values, recent.scales), window.slots, (older.values, older.scales), *history_slots
    ended_lanes = next_power_of_2(window.longest) if window.ended else 0
    has_tails = bool(recent.codec[4] or older.codec[4])
    sizes = window.longest, history_count, paged, ended_lanes
    shape = Shape(queries.shape[1], recent.codec, older.codec, *sizes, sinks is None, has_tails)
    tokens, heads, width = queries.shape
    is_split = hopper_split.suits(queries, shape)
    if heads == groups * GROUP_HEADS.value and not is_split:
        codes = empty_rows(queries, tokens, heads * width, dtype=torch.float8_e4m3fn)
        outputs = Rows(codes, queries.new_empty(tokens, groups, dtype=torch.float32), queries.dtype)
    else:
        outputs = Rows.unrounded(queries.new_empty(tokens, heads * width))
    if is_split:
        tiles = sum(cdiv(each.longest, TILE.value) for each in (window, history) if each is not None)
        hopper_split.attend(query, lists, sinks, outputs.values.view_as(queries), tiles, shape)
    else:
        hopper_stream.attend(query, lists, sinks, outputs, shape)
    return outputs
