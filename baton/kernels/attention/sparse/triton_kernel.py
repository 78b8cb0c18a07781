"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed, Paged, history_operands
from baton.kernels.attention.segments import LOG2_E
from baton.kernels.attention.sparse import hopper, hopper_tiles
from baton.kernels.attention.tile_softmax import (
    add_stored_tiles,
    initial_state,
    inverse_total,
    load_turns,
    paged_slots,
    split_count,
    take_tile,
    tile_storage,
    tiling_for,
    turn_back,
)
from baton.kernels.exact_sum import in_plain_order
from baton.kernels.gemm.activations import Rows
from baton.kernels.kv_cache.row_codecs import load_rows
from baton.kernels.kv_cache.row_formats import FP4_E4M3, FP4_E8M0, FP8_E8M0, FP8_WITH_TAIL
from baton.kernels.kv_cache.tail_rotation import rotate_tail
from baton.kernels.sizes import cdiv, next_power_of_2

_HOPPER_FORMATS = (FP8_E8M0, FP8_WITH_TAIL, FP4_E4M3, FP4_E8M0)


def sparse_attention_triton(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | Paged | None,
    *,
    query_eps: float | None = None,
) -> Tensor:
    return attend_triton(queries, sinks, rotary, positions, window, history, query_eps).values.view_as(queries)


def attend_triton(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | Paged | None,
    query_eps: float | None,
    groups: int = 0,
) -> Rows:
    """The outputs [T, heads * width]. With `groups`, they are quantised if the kernel can do that."""
    tokens, heads, width = queries.shape
    if _suits_hopper_kernel(queries, rotary, window, history):
        return hopper.attend(
            queries, rotary, positions, width**-0.5, window, history, sinks=sinks, query_eps=query_eps, groups=groups
        )
    tiling, outputs = tiling_for(queries), torch.empty_like(queries)
    tiles = sum(cdiv(each.longest, tiling.rows) for each in (window, history) if each is not None)
    splits = split_count(queries, tiling, tiles)
    stored = tile_storage(queries, tiling, tiles) if splits > 1 else None
    _attend_kernel[(tokens, splits, cdiv(heads, tiling.heads))](
        *(queries, sinks, rotary, positions, outputs, tuple(stored or ()), tiles, query_eps),
        *(window.rows.values, window.rows.scales, window.slots, *history_operands(history)),
        *(heads, window.longest, next_power_of_2(window.longest) if window.ended else 0),
        *(window.rows.codec, (history or window).rows.codec, width, rotary.shape[1], tiling.heads, tiling.rows),
        num_warps=tiling.warps,
        num_stages=1,
        enable_fp_fusion=False,
    )
    if stored:
        add_stored_tiles(stored, tiling, sinks, rotary, positions, outputs)
    return Rows.unrounded(outputs.flatten(1))


def _suits_hopper_kernel(queries: Tensor, rotary: Tensor, window: Listed, history: Listed | Paged | None) -> bool:
    return (
        hardware.runs_gluon_on(queries)
        and (queries.shape[2], rotary.shape[1]) == (hopper_tiles.WIDTH.value, hopper_tiles.ROTATED.value)
        and all(each.rows.format in _HOPPER_FORMATS for each in (window, history) if each is not None)
    )


@triton.jit(do_not_specialize=["positions", "tiles", "table_stride", "sequences"])
def _attend_kernel(
    queries: tl.tensor,
    sinks: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    stored: tl.tuple,
    tiles: tl.tensor,
    query_eps: tl.tensor,
    window_values: tl.tensor,
    window_scales: tl.tensor,
    window_slots: tl.tensor,
    history_values: tl.tensor,
    history_scales: tl.tensor,
    history_slots: tl.tensor,  # lists or, with PAGED, a block table
    table_stride: tl.tensor,
    sequences: tl.tensor,
    HISTORY_COUNT: tl.constexpr,
    PAGED: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW_COUNT: tl.constexpr,
    ENDED_LANES: tl.constexpr,
    WINDOW_CODEC: tl.constexpr,
    HISTORY_CODEC: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(2) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    inside = heads < HEADS
    offsets = heads[:, None] * WIDTH + tl.arange(0, WIDTH)
    position = tl.load(positions + token)
    query = tl.load(queries + token * HEADS * WIDTH + offsets, inside[:, None], 0.0)
    scales = tl.full((TILE_HEADS,), LOG2_E * WIDTH**-0.5, tl.float32)
    if query_eps is not None:
        scales *= tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) / WIDTH + query_eps)
    query = rotate_tail(query.to(tl.float32), rotary, position, ROTATED, False).to(query.dtype)

    window_count, history_count = WINDOW_COUNT, HISTORY_COUNT
    if ENDED_LANES:
        lanes = tl.arange(0, ENDED_LANES)
        listed = tl.load(window_slots + token * WINDOW_COUNT + lanes, lanes < WINDOW_COUNT, -1)
        window_count = tl.min(tl.where(listed < 0, lanes, WINDOW_COUNT))
    if sequences is not None:
        history_count = (position + 1) // PAGED[1]
        history_slots += tl.load(sequences + token).to(tl.int64) * table_stride
    window_tiles = tl.cdiv(window_count, TILE_ROWS)
    count = window_tiles + tl.cdiv(history_count, TILE_ROWS)
    share = tl.cdiv(count, tl.num_programs(1))
    first, stop = split * share, tl.minimum((split + 1) * share, count)

    state = initial_state(sinks, heads, HEADS, WIDTH)
    for tile in range(first, tl.minimum(stop, window_tiles)):
        entries = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        slots = tl.load(window_slots + token * WINDOW_COUNT + entries, entries < window_count, -1)
        rows = in_plain_order(load_rows(window_values, window_scales, slots, WIDTH, WINDOW_CODEC, query.dtype))
        logits = tl.dot(query, tl.trans(rows), input_precision="ieee")
        state = take_tile(state, logits, scales, rows, slots, stored, token * tiles + tile, heads, HEADS)
    if history_slots is not None:
        for tile in range(tl.maximum(first, window_tiles), stop):
            entries = (tile - window_tiles) * TILE_ROWS + tl.arange(0, TILE_ROWS)
            if sequences is None:
                slots = tl.load(history_slots + token * HISTORY_COUNT + entries, entries < HISTORY_COUNT, -1)
            else:
                slots = paged_slots(history_slots, entries, history_count, PAGED)
            rows = in_plain_order(load_rows(history_values, history_scales, slots, WIDTH, HISTORY_CODEC, query.dtype))
            logits = tl.dot(query, tl.trans(rows), input_precision="ieee")
            state = take_tile(state, logits, scales, rows, slots, stored, token * tiles + tile, heads, HEADS)
    if len(stored) == 0:
        output = (state[2] * inverse_total(state[1])[:, None]).to(query.dtype)
        output = turn_back(output, load_turns(rotary, position, ROTATED - WIDTH, WIDTH, ROTATED))
        tl.store(outputs + token * HEADS * WIDTH + offsets, output, inside[:, None])
    else:
        tl.store(stored[3] + token, count)
