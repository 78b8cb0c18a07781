"""The Triton kernels and their launches. A list takes `tile_softmax`, and a whole context takes `segments`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent.operands import Queries
from baton.kernels.attention.segments import (
    LOG2_E,
    absorb,
    empty_state,
    merge,
    merge_stored,
    segment_count,
    segment_start,
    segment_storage,
    store_state,
)
from baton.kernels.attention.sparse import hopper, hopper_tiles
from baton.kernels.attention.tile_softmax import (
    add_stored_tiles,
    initial_state,
    inverse_total,
    paged_slots,
    split_count,
    take_tile,
    tile_storage,
    tiling_for,
)
from baton.kernels.exact_sum import in_plain_order
from baton.kernels.kv_cache.row_codecs import load_rows
from baton.kernels.kv_cache.row_formats import FP8_FLOAT
from baton.kernels.kv_cache.tail_rotation import rotate_tail
from baton.kernels.sizes import cdiv


def latent_attention_triton(queries: Queries, latents: Listed | Paged, keys: Tensor | None) -> Tensor:
    latent, turning, rotary, positions, scale = queries
    if isinstance(latents, Listed) and _suits_hopper_kernel(latent, latents, keys):
        apart = None if keys is None else (turning, keys)
        return hopper.attend(latent, rotary, positions, scale, latents, None, apart=apart).values.view_as(latent)
    (tokens, heads, width), tiling, outputs = latent.shape, tiling_for(latent), torch.empty_like(latent)
    pieces = segment_count(latents.longest) if isinstance(latents, Paged) else cdiv(latents.longest, tiling.rows)
    splits, rows, rotated = split_count(latent, tiling, pieces), latents.rows, turning.shape[2]

    def launch(stored: tuple[Tensor, ...], *source: object) -> None:
        _attend_kernel[tokens, splits, cdiv(heads, tiling.heads)](
            *(latent, turning, *turning.stride()[:2], rotary, positions, scale * LOG2_E.value, outputs, stored, pieces),
            *(rows.values, rows.scales, keys, heads, rows.codec, *source, width, rotated, *tiling[:2]),
            num_warps=tiling.warps,
            num_stages=1,
            enable_fp_fusion=False,
        )

    if isinstance(latents, Paged):
        pages, states = latents.pages, segment_storage(latent, tokens, pieces) if splits > 1 else ()
        launch(states, pages.table, pages.table.stride(0), pages.sequences, 0, latents.layout)
        if states:
            _merge_kernel[tokens, heads](states, pieces, positions, outputs, heads, width, enable_fp_fusion=False)
    else:
        tiles = tile_storage(latent, tiling, pieces) if splits > 1 else None
        launch(tuple(tiles or ()), latents.slots, None, None, latents.longest, None)
        if tiles:
            add_stored_tiles(tiles, tiling, None, None, positions, outputs)
    return outputs


def _suits_hopper_kernel(latent: Tensor, latents: Listed, keys: Tensor | None) -> bool:
    return (
        hardware.runs_gluon_on(latent)
        and latent.shape[2] == hopper_tiles.WIDTH.value
        and (keys is None or (keys.shape[1], keys.dtype) == (hopper_tiles.ROTATED.value, torch.bfloat16))
        and latents.rows.format == FP8_FLOAT
    )


@triton.jit
def _logits(
    queries: tl.tuple, values: tl.tensor, scales: tl.tensor, keys: tl.tensor, slots: tl.tensor, CODEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's logits, and its rows."""
    query = queries[0]
    rows = in_plain_order(load_rows(values, scales, slots, query.shape[1], CODEC, query.dtype))
    logits = tl.dot(query, tl.trans(rows), input_precision="ieee")
    if keys is not None:
        ROTATED: tl.constexpr = queries[1].shape[1]
        channels = tl.arange(0, ROTATED)
        key = tl.load(keys + slots.to(tl.int64)[:, None] * ROTATED + channels, (slots >= 0)[:, None], 0.0)
        logits = tl.dot(queries[1], tl.trans(key.to(query.dtype)), logits, input_precision="ieee")
    return logits, rows


@triton.jit(do_not_specialize=["positions", "pieces", "table_stride", "sequences"])
def _attend_kernel(
    queries: tl.tensor,
    turning: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    outputs: tl.tensor,
    stored: tl.tuple,
    pieces: tl.tensor,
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
    inside = heads < HEADS
    offsets = heads[:, None] * WIDTH + tl.arange(0, WIDTH)
    position = tl.load(positions + token)
    query = tl.load(queries + token * HEADS * WIDTH + offsets, inside[:, None], 0.0)
    both: tl.tuple = (query,)
    if keys is not None:
        turning += token * token_stride + heads[:, None] * head_stride + tl.arange(0, ROTATED)
        turned = tl.load(turning, inside[:, None], 0.0).to(tl.float32)
        both += (rotate_tail(turned, rotary, position, ROTATED, False).to(query.dtype),)
    state = initial_state(None, heads, HEADS, WIDTH)
    if sequences is None:
        count = tl.minimum(position + 1, COUNT)
        tiles = tl.cdiv(count, TILE_ROWS)
        share, head_scales = tl.cdiv(tiles, tl.num_programs(1)), tl.full((TILE_HEADS,), scale, tl.float32)
        for tile in range(split * share, tl.minimum((split + 1) * share, tiles)):
            entries = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
            slots = tl.load(lists + token * COUNT + entries, entries < count, -1)
            logits, rows = _logits(both, values, scales, keys, slots, CODEC)
            state = take_tile(state, logits, head_scales, rows, slots, stored, token * pieces + tile, heads, HEADS)
        if len(stored):
            tl.store(stored[3] + token, tiles)
    else:
        blocks, segment = lists + tl.load(sequences + token).to(tl.int64) * table_stride, split
        while segment_start(segment) <= position:
            own = empty_state(TILE_HEADS, WIDTH)
            for start in range(segment_start(segment), tl.minimum(segment_start(segment + 1), position + 1), TILE_ROWS):
                slots = paged_slots(blocks, start + tl.arange(0, TILE_ROWS), position + 1, PAGED)
                logits, rows = _logits(both, values, scales, keys, slots, CODEC)
                own = absorb(own, tl.where(slots >= 0, logits, -float("inf")), scale, rows)
            if len(stored):
                store_state(stored, (token * pieces + segment) * HEADS + heads, own, inside, WIDTH)
            else:
                state = merge(state, own)
            segment += tl.num_programs(1)
    if len(stored) == 0:
        tl.store(
            outputs + token * HEADS * WIDTH + offsets, state[2] * inverse_total(state[1])[:, None], inside[:, None]
        )


@triton.jit(do_not_specialize=["segments", "positions"])
def _merge_kernel(
    stored: tl.tuple,
    segments: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    places, position = token * segments * HEADS + head, tl.load(positions + token)
    state = merge_stored(empty_state(1, WIDTH), stored, places, 0, position, HEADS, WIDTH)
    outputs += (token * HEADS + head[:, None]) * WIDTH + tl.arange(0, WIDTH)
    tl.store(outputs, state[2] * inverse_total(state[1])[:, None])
