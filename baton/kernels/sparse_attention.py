"""Attention of all heads over listed cache rows, each of which is both key and value.

Queries are rotated to their positions on the way in, and outputs are rotated back.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch, hopper
from baton.kernels import sparse_attention_hopper as gluon_kernel
from baton.kernels.row_codecs import load_rows
from baton.kernels.row_formats import FP4_E4M3, FP8_E8M0, Rows
from baton.kernels.tail_rotation import rotate_tail, rotate_tail_torch

_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_SPLITS = 16
_PROGRAMS = 132  # one for each multiprocessor of a Hopper GPU
_TWIN_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Listed:
    rows: Rows
    slots: Tensor  # contiguous int32 [T, n]; a negative entry, anywhere in a list, means no row


def sparse_attention(
    queries: Tensor, sinks: Tensor, rotary: Tensor, positions: Tensor, window: Listed, history: Listed | None
) -> Tensor:
    """Outputs for contiguous queries [T, heads, width]. One softmax covers both lists and the float32 sinks [heads]."""
    attend = sparse_attention_triton if dispatch.runs_triton(queries) else sparse_attention_torch
    return attend(queries, sinks, rotary, positions, window, history)


def sparse_attention_torch(
    queries: Tensor, sinks: Tensor, rotary: Tensor, positions: Tensor, window: Listed, history: Listed | None
) -> Tensor:
    tokens, _, width = queries.shape
    lists = [window] if history is None else [window, history]
    rotated = rotate_tail_torch(queries, rotary, positions).to(queries.dtype).float() / math.sqrt(width)
    # Neighbouring tokens list mostly the same rows, so each is unpacked once.
    distinct = [listed.slots.unique(return_inverse=True) for listed in lists]
    unpacked = torch.cat([listed.rows.read(slots) for listed, (slots, _) in zip(lists, distinct, strict=True)])
    picks = torch.cat([inverse + i * len(distinct[0][0]) for i, (_, inverse) in enumerate(distinct)], 1)
    absent = torch.cat([listed.slots for listed in lists], 1)[:, None] < 0
    outputs = torch.empty_like(rotated)
    step = max(1, _TWIN_ELEMENTS // (picks.shape[1] * width))
    for first in range(0, tokens, step):
        part = slice(first, first + step)
        rows = torch.nn.functional.embedding(picks[part], unpacked)
        logits = (rotated[part] @ rows.mT).masked_fill_(absent[part], -torch.inf)
        with_sinks = torch.cat([logits, sinks[:, None].expand(len(logits), -1, 1)], 2)
        outputs[part] = with_sinks.softmax(2)[..., :-1] @ rows
    return rotate_tail_torch(outputs, rotary, positions, inverse=True).to(queries.dtype)


def sparse_attention_triton(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | None,
    splits: int | None = None,
) -> Tensor:
    """`splits` caps the programs that share a token's rows. Fix it to make results independent of the batch."""
    tokens, heads, width = queries.shape
    wide = queries.dtype == torch.float32
    tile_heads = 16 if wide else min(64, max(16, triton.next_power_of_2(heads)))
    tile_rows = 32 if wide else 64
    head_tiles = triton.cdiv(heads, tile_heads)
    window_count, history_count = window.slots.shape[1], history.slots.shape[1] if history else 0
    tiles = triton.cdiv(window_count, tile_rows) + triton.cdiv(history_count, tile_rows)
    split_tiles = triton.cdiv(tiles, min(_MAX_SPLITS, splits or max(1, _PROGRAMS // max(1, tokens * head_tiles))))
    splits = triton.cdiv(tiles, split_tiles)

    outputs = torch.empty_like(queries)
    parts = queries.new_empty(tokens, splits, heads, width) if splits > 1 else outputs
    log_sums = sinks.new_empty(tokens, splits, heads) if splits > 1 else None
    grid = tokens, splits, head_tiles
    operands = (
        *(queries, sinks, rotary, positions, parts, log_sums, split_tiles),
        *(window.rows.values, window.rows.scales, window.slots),
        *((history.rows.values, history.rows.scales, history.slots) if history else (None, None, None)),
        *(heads, window_count, history_count),
    )
    if _suits_hopper_kernel(queries, rotary, window, history):
        gluon_kernel.attend_kernel[grid](*operands, triton.next_power_of_2(tiles), num_warps=gluon_kernel.WARPS)
    else:
        codecs = window.rows.codec, (history or window).rows.codec
        warps = 8 if tile_heads * width >= 16384 else 4
        _attend_kernel[grid](
            *operands, width, rotary.shape[1], *codecs, tile_heads, tile_rows, num_warps=warps, num_stages=1
        )
    if splits > 1:
        _merge_kernel[(tokens, heads)](
            parts, log_sums, rotary, positions, outputs, splits, heads, width, rotary.shape[1], _MAX_SPLITS, num_warps=2
        )
    return outputs


def _suits_hopper_kernel(queries: Tensor, rotary: Tensor, window: Listed, history: Listed | None) -> bool:
    return (
        hopper.takes(queries)
        and (queries.shape[1] % gluon_kernel.TILE.value, queries.shape[2]) == (0, gluon_kernel.WIDTH.value)
        and rotary.shape[1] == gluon_kernel.ROTATED.value
        and window.rows.format == FP8_E8M0
        and (history is None or history.rows.format == FP4_E4M3)
    )


@triton.jit(do_not_specialize=["positions", "split_tiles"])
def _attend_kernel(
    queries: tl.tensor,
    sinks: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    split_tiles: tl.tensor,
    window_values: tl.tensor,
    window_scales: tl.tensor,
    window_slots: tl.tensor,
    history_values: tl.tensor,
    history_scales: tl.tensor,
    history_slots: tl.tensor,
    HEADS: tl.constexpr,
    WINDOW_COUNT: tl.constexpr,
    HISTORY_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    WINDOW_CODEC: tl.constexpr,
    HISTORY_CODEC: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(2) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    inside = heads < HEADS
    offsets = heads[:, None] * WIDTH + tl.arange(0, WIDTH)
    position = tl.load(positions + token)
    query = tl.load(queries + token * HEADS * WIDTH + offsets, inside[:, None], 0.0)
    query = rotate_tail(query.to(tl.float32), rotary, position, ROTATED, False).to(query.dtype)

    # The first split starts from the sink. A finite floor keeps a split without rows free of NaN.
    peak = tl.load(sinks + heads, inside & (split == 0), -1e30) * _LOG2_E
    state = peak, tl.zeros((TILE_HEADS,), tl.float32) + (split == 0), tl.zeros((TILE_HEADS, WIDTH), tl.float32)
    first, stop = split * split_tiles * TILE_ROWS, (split + 1) * split_tiles * TILE_ROWS
    for start in range(first, tl.minimum(stop, WINDOW_COUNT), TILE_ROWS):
        entries = start + tl.arange(0, TILE_ROWS)
        slots = tl.load(window_slots + token * WINDOW_COUNT + entries, entries < WINDOW_COUNT, -1)
        state = _absorb(state, query, window_values, window_scales, slots, WINDOW_CODEC)
    if history_slots is not None:
        BEFORE: tl.constexpr = (WINDOW_COUNT + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        for start in range(tl.maximum(first - BEFORE, 0), tl.minimum(stop - BEFORE, HISTORY_COUNT), TILE_ROWS):
            entries = start + tl.arange(0, TILE_ROWS)
            slots = tl.load(history_slots + token * HISTORY_COUNT + entries, entries < HISTORY_COUNT, -1)
            state = _absorb(state, query, history_values, history_scales, slots, HISTORY_CODEC)

    peak, total, output = state
    total = tl.maximum(total, 1e-30)
    output *= (1 / total)[:, None]
    part = token * tl.num_programs(1) + split
    if log_sums is None:
        output = rotate_tail(output, rotary, position, ROTATED, True)
    else:
        tl.store(log_sums + part * HEADS + heads, peak + tl.log2(total), inside)
    tl.store(parts + part * HEADS * WIDTH + offsets, output, inside[:, None])


@triton.jit
def _absorb(
    state: tl.tuple, query: tl.tensor, values: tl.tensor, scales: tl.tensor, slots: tl.tensor, CODEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax, in base 2."""
    peak, total, output = state
    WIDTH: tl.constexpr = query.shape[1]
    rows = load_rows(values, scales, slots, WIDTH, CODEC, query.dtype)
    logits = tl.dot(query, tl.trans(rows), input_precision="ieee") * (_LOG2_E * WIDTH**-0.5)
    logits = tl.where(slots >= 0, logits, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    decay, weights = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak[:, None])
    output = tl.dot(weights.to(query.dtype), rows, output * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), output


@triton.jit(do_not_specialize=["positions", "splits"])
def _merge_kernel(
    parts: tl.tensor,
    log_sums: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lanes, columns = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, WIDTH)[None, :]
    rows = (token * splits + lanes) * HEADS + head
    position = tl.load(positions + token)
    log_sum = tl.load(log_sums + rows, lanes < splits, -float("inf"))
    part = tl.load(parts + rows * WIDTH + columns, lanes < splits, 0.0).to(tl.float32)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(part * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(outputs + (token * HEADS + head) * WIDTH + columns, rotate_tail(merged, rotary, position, ROTATED, True))
