"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed, Paged, history_operands
from baton.kernels.attention.running_softmax import (
    LOG2_E,
    absorb,
    merge_splits,
    most_splits,
    paged_slots,
    split_buffers,
    tile_shape,
)
from baton.kernels.attention.sparse import hopper, hopper_tiles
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
    splits: int | None = None,
    *,
    query_eps: float | None = None,
) -> Tensor:
    """`splits` caps the programs that share a token's rows. Fix it to make results independent of the batch."""
    tokens, heads, width = queries.shape
    tile_heads, tile_rows, warps = tile_shape(queries)
    head_tiles = cdiv(heads, tile_heads)
    tiles = sum(cdiv(each.longest, tile_rows) for each in (window, history) if each is not None)
    split_tiles = cdiv(tiles, most_splits(tokens * head_tiles, splits))
    splits = cdiv(tiles, split_tiles)

    outputs = torch.empty_like(queries)
    parts, log_sums = split_buffers(outputs, splits)
    if _suits_hopper_kernel(queries, rotary, window, history):
        operands = queries, rotary, positions, width**-0.5, window, history, parts, log_sums
        hopper.attend(*operands, sinks=sinks, query_eps=query_eps)
    else:
        _attend_kernel[(tokens, splits, head_tiles)](
            *(queries, sinks, rotary, positions, parts, log_sums, split_tiles, query_eps),
            *(window.rows.values, window.rows.scales, window.slots, *history_operands(history)),
            *(heads, window.longest, next_power_of_2(window.longest) if window.ended else 0),
            *(window.rows.codec, (history or window).rows.codec, width, rotary.shape[1], tile_heads, tile_rows),
            num_warps=warps,
            num_stages=1,
        )
    if log_sums is not None:
        merge_splits(parts, log_sums, rotary, positions, outputs)
    return outputs


def _suits_hopper_kernel(queries: Tensor, rotary: Tensor, window: Listed, history: Listed | Paged | None) -> bool:
    return (
        hardware.runs_gluon_on(queries)
        and (queries.shape[2], rotary.shape[1]) == (hopper_tiles.WIDTH.value, hopper_tiles.ROTATED.value)
        and all(each.rows.format in _HOPPER_FORMATS for each in (window, history) if each is not None)
    )


@triton.jit(do_not_specialize=["positions", "split_tiles", "table_stride", "sequences"])
def _attend_kernel(
    queries: tl.tensor,
    sinks: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    split_tiles: tl.tensor,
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
    scale = LOG2_E * WIDTH**-0.5
    if query_eps is not None:
        scale *= tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1, keep_dims=True) / WIDTH + query_eps)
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
    if ENDED_LANES or sequences is not None:
        split_tiles = tl.cdiv(window_tiles + tl.cdiv(history_count, TILE_ROWS), tl.num_programs(1))

    # The first split starts from the sink. A finite floor keeps a split without rows free of NaN.
    peak = tl.load(sinks + heads, inside & (split == 0), -1e30) * LOG2_E
    state = peak, tl.zeros((TILE_HEADS,), tl.float32) + (split == 0), tl.zeros((TILE_HEADS, WIDTH), tl.float32)
    first, stop = split * split_tiles * TILE_ROWS, (split + 1) * split_tiles * TILE_ROWS
    for start in range(first, tl.minimum(stop, window_count), TILE_ROWS):
        entries = start + tl.arange(0, TILE_ROWS)
        slots = tl.load(window_slots + token * WINDOW_COUNT + entries, entries < window_count, -1)
        rows = load_rows(window_values, window_scales, slots, WIDTH, WINDOW_CODEC, query.dtype)
        state = absorb(state, tl.dot(query, tl.trans(rows), input_precision="ieee") * scale, rows, slots)
    if history_slots is not None:
        before = window_tiles * TILE_ROWS
        for start in range(tl.maximum(first - before, 0), tl.minimum(stop - before, history_count), TILE_ROWS):
            entries = start + tl.arange(0, TILE_ROWS)
            if sequences is None:
                slots = tl.load(history_slots + token * HISTORY_COUNT + entries, entries < HISTORY_COUNT, -1)
            else:
                slots = paged_slots(history_slots, entries, history_count, PAGED)
            rows = load_rows(history_values, history_scales, slots, WIDTH, HISTORY_CODEC, query.dtype)
            state = absorb(state, tl.dot(query, tl.trans(rows), input_precision="ieee") * scale, rows, slots)

    peak, total, output = state
    total = tl.maximum(total, 1e-30)
    output *= (1 / total)[:, None]
    part = token * tl.num_programs(1) + split
    if log_sums is None:
        output = rotate_tail(output, rotary, position, ROTATED, True)
    else:
        tl.store(log_sums + part * HEADS + heads, peak + tl.log2(total), inside)
    tl.store(parts + part * HEADS * WIDTH + offsets, output, inside[:, None])
