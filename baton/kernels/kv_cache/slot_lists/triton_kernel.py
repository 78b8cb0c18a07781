"""The Triton kernels and their launches."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.kv_cache.slot_lists.operands import Pages
from baton.kernels.sizes import cdiv, next_power_of_2

_POOLED_LANES = 512


def window_slots_triton(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    slots = pages.table.new_empty(len(pages.positions), window)
    _window_slots_kernel[(len(slots),)](
        *(pages.table, pages.table.stride(0), pages.sequences, pages.positions, floors, slots),
        *(pages.block_rows, window, next_power_of_2(window)),
        **dependent_launch.options(slots.device),
    )
    return slots


def selected_slots_triton(
    pages: Pages, selection: Tensor, pool: Tensor | None, pool_block: int
) -> tuple[Tensor, Tensor]:
    tokens, count = selection.shape
    indices, slots = torch.empty_like(selection), torch.empty_like(selection)
    _selected_slots_kernel[(tokens,)](
        *(pages.table, pages.table.stride(0), pages.sequences, selection, pool, indices, slots),
        *(pages.block_rows, 0 if pool is None else pool.shape[1], pool_block, count, next_power_of_2(count)),
        **dependent_launch.options(slots.device),
    )
    return indices, slots


def pooled_slots_triton(pages: Pages, groups: Tensor, ratio: int, first: int) -> Tensor:
    tokens, count = groups.shape
    slots = groups.new_empty(tokens, (count + 1) * ratio)
    _pooled_slots_kernel[tokens, cdiv(slots.shape[1], _POOLED_LANES)](
        *(pages.table, pages.table.stride(0), pages.sequences, pages.positions, groups, slots),
        *(pages.block_rows, count, ratio, first, _POOLED_LANES),
    )
    return slots


@triton.jit
def look_up_slots(blocks: tl.tensor, indices: tl.tensor, wanted: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """The slots of row indices, given one sequence's row of a block table; -1 where none is wanted."""
    return tl.where(wanted, tl.load(blocks + indices // BLOCK_ROWS, wanted, 0) * BLOCK_ROWS + indices % BLOCK_ROWS, -1)


@triton.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "floors"])
def _window_slots_kernel(
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    floors: tl.tensor,
    slots: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    release_then_await(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    indices = tl.load(positions + token) + 1 - WINDOW + lanes
    wanted = (lanes < WINDOW) & (indices >= 0)
    if floors is not None:
        wanted &= indices >= tl.load(floors + token)
    blocks = table + tl.load(sequences + token).to(tl.int64) * table_stride
    tl.store(slots + token * WINDOW + lanes, look_up_slots(blocks, indices, wanted, BLOCK_ROWS), lanes < WINDOW)


@triton.jit(do_not_specialize=["table", "table_stride", "sequences"])
def _selected_slots_kernel(
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    selection: tl.tensor,
    pool: tl.tensor,
    indices: tl.tensor,
    slots: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    POOL_BLOCKS: tl.constexpr,
    POOL_BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    release_then_await(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    chosen = tl.load(selection + token * COUNT + lanes, lanes < COUNT, -1)
    wanted = chosen >= 0
    if pool is not None:
        firsts = tl.load(pool + token * POOL_BLOCKS + chosen // POOL_BLOCK, wanted, 0) * POOL_BLOCK
        chosen = tl.where(wanted, firsts + chosen % POOL_BLOCK, -1)
    blocks = table + tl.load(sequences + token).to(tl.int64) * table_stride
    tl.store(indices + token * COUNT + lanes, chosen, lanes < COUNT)
    tl.store(slots + token * COUNT + lanes, look_up_slots(blocks, chosen, wanted, BLOCK_ROWS), lanes < COUNT)


@triton.jit(do_not_specialize=["table", "table_stride", "sequences", "positions"])
def _pooled_slots_kernel(
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    groups: tl.tensor,
    slots: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    RATIO: tl.constexpr,
    FIRST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = (COUNT + 1) * RATIO
    token, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    position, places = tl.load(positions + token), lanes // RATIO
    finished = (position + 1) // RATIO
    chosen = tl.load(groups + token * COUNT + places, places < COUNT, -1)
    indices = tl.where(places == tl.minimum(finished, COUNT), finished, chosen) * RATIO + lanes % RATIO
    blocks = table + tl.load(sequences + token).to(tl.int64) * table_stride
    wanted = (indices >= FIRST) & (indices <= position)
    tl.store(slots + token * WIDTH + lanes, look_up_slots(blocks, indices, wanted, BLOCK_ROWS), lanes < WIDTH)
