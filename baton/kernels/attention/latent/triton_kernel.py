"""The Triton kernels and their launches."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent.operands import Queries
from baton.kernels.attention.running_softmax import (
    absorb,
    merge_splits,
    most_splits,
    paged_slots,
    split_buffers,
    tile_shape,
)
from baton.kernels.attention.sparse import hopper, hopper_tiles
from baton.kernels.kv_cache.row_codecs import load_rows
from baton.kernels.kv_cache.row_formats import FP8_FLOAT
from baton.kernels.kv_cache.tail_rotation import rotate_tail
from baton.kernels.sizes import cdiv


def latent_attention_triton(
    queries: Queries, latents: Listed | Paged, keys: Tensor, splits: int | None = None
) -> Tensor:
    """`splits` caps the programs that share a token's rows. Fix it to make results independent of the batch."""
    latent, turning, rotary, positions, scale = queries
    (tokens, heads, width), (tile_heads, tile_rows, warps) = latent.shape, tile_shape(latent)
    head_tiles = cdiv(heads, tile_heads)
    splits = min(most_splits(tokens * head_tiles, splits), cdiv(latents.longest, tile_rows))
    outputs = torch.empty_like(latent)
    parts, log_sums = split_buffers(outputs, splits)
    grid, rows = (tokens, splits, head_tiles), latents.rows
    operands = (
        *(latent, turning, turning.stride(0), turning.stride(1), rotary, positions, scale * math.log2(math.e)),
        *(parts, log_sums, rows.values, rows.scales, keys, heads, rows.codec),
    )
    shape = width, keys.shape[1], tile_heads, tile_rows
    if isinstance(latents, Paged):
        pages = latents.pages
        source = pages.table, pages.table.stride(0), pages.sequences, 0, latents.layout
        _attend_kernel[grid](*operands, *source, *shape, num_warps=warps, num_stages=1)
    elif _suits_hopper_kernel(latent, latents, keys):
        hopper.attend(latent, rotary, positions, scale, latents, None, parts, log_sums, apart=(turning, keys))
    else:
        listed = latents.slots, None, None, latents.longest, None
        _attend_kernel[grid](*operands, *listed, *shape, num_warps=warps, num_stages=1)
    if log_sums is not None:
        merge_splits(parts, log_sums, None, positions, outputs)
    return outputs


def _suits_hopper_kernel(latent: Tensor, latents: Listed, keys: Tensor) -> bool:
    width, rotated = hopper_tiles.WIDTH.value, hopper_tiles.ROTATED.value
    return (
        hardware.runs_gluon_on(latent)
        and (latent.shape[2], keys.shape[1], keys.dtype) == (width, rotated, torch.bfloat16)
        and latents.rows.format == FP8_FLOAT
    )


@triton.jit(do_not_specialize=["positions", "table_stride", "sequences"])
def _attend_kernel(
    queries: tl.tensor,
    turning: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    CODEC: tl.constexpr,
    lists: tl.tensor,  # or, with PAGED, a block table
    table_stride: tl.tensor,
    sequences: tl.tensor,
    COUNT: tl.constexpr,
    PAGED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    token, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads = tl.program_id(2) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    inside, channels = heads < HEADS, tl.arange(0, ROTATED)
    offsets = heads[:, None] * WIDTH + tl.arange(0, WIDTH)
    position = tl.load(positions + token)
    query = tl.load(queries + token * HEADS * WIDTH + offsets, inside[:, None], 0.0)
    turned = tl.load(turning + token * token_stride + heads[:, None] * head_stride + channels, inside[:, None], 0.0)
    turned = rotate_tail(turned.to(tl.float32), rotary, position, ROTATED, False).to(query.dtype)
    if sequences is None:
        count, own = tl.minimum(position + 1, COUNT), lists + token * COUNT
    else:
        count, own = position + 1, lists + tl.load(sequences + token).to(tl.int64) * table_stride

    # A finite floor keeps a split without rows free of NaN.
    peak = tl.full((TILE_HEADS,), -1e30, tl.float32)
    state = peak, tl.zeros((TILE_HEADS,), tl.float32), tl.zeros((TILE_HEADS, WIDTH), tl.float32)
    share = tl.cdiv(count, TILE_ROWS * tl.num_programs(1)) * TILE_ROWS
    for start in range(split * share, tl.minimum((split + 1) * share, count), TILE_ROWS):
        entries = start + tl.arange(0, TILE_ROWS)
        if sequences is None:
            slots = tl.load(own + entries, entries < count, -1)
        else:
            slots = paged_slots(own, entries, count, PAGED)
        rows = load_rows(values, scales, slots, WIDTH, CODEC, query.dtype)
        key = tl.load(keys + slots.to(tl.int64)[:, None] * ROTATED + channels, (slots >= 0)[:, None], 0.0)
        logits = tl.dot(query, tl.trans(rows), input_precision="ieee")
        logits = tl.dot(turned, tl.trans(key.to(query.dtype)), logits, input_precision="ieee")
        state = absorb(state, logits * scale, rows, slots)

    peak, total, output = state
    total = tl.maximum(total, 1e-30)
    part = token * tl.num_programs(1) + split
    if log_sums is not None:
        tl.store(log_sums + part * HEADS + heads, peak + tl.log2(total), inside)
    tl.store(parts + part * HEADS * WIDTH + offsets, output * (1 / total)[:, None], inside[:, None])
