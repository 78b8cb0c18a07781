"""Turns the rows that each token attends to into physical slots. A negative entry means no row."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sizes import next_power_of_2


@dataclass(frozen=True)
class Pages:
    """Where T tokens find their sequences' rows. The tokens of a sequence are adjacent and in order."""

    table: Tensor  # [sequences, blocks]
    sequences: Tensor  # [T], each token's row of the table
    positions: Tensor  # [T]
    block_rows: int

    def of_tokens(self, tokens: slice | Tensor) -> Pages:
        return replace(self, sequences=self.sequences[tokens], positions=self.positions[tokens])

    def slots(self, indices: Tensor) -> Tensor:
        """The slots of row indices [T, n]; -1 for negative ones."""
        blocks = self.table[self.sequences[:, None], indices.clamp(min=0) // self.block_rows]
        return torch.where(indices >= 0, blocks * self.block_rows + indices % self.block_rows, -1)


def window_slots(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    """[T, window]: the positions up to each token's own, oldest first, leaving out any below its floor."""
    return (window_slots_triton if dispatch.runs_triton(pages.table) else window_slots_torch)(pages, window, floors)


def span_slots(pages: Pages, firsts: Tensor, lasts: Tensor, width: int) -> Tensor:
    """[T, width]: each token's positions from `firsts` to `lasts` inclusive, and then -1."""
    indices = firsts[:, None] + torch.arange(width, dtype=torch.int32, device=firsts.device)
    return pages.slots(torch.where(indices <= lasts[:, None], indices, -1))


def selected_slots(pages: Pages, selection: Tensor, pool: Tensor | None, pool_block: int) -> tuple[Tensor, Tensor]:
    """The row indices and the slots of a selection [T, K].

    With a pool [T, blocks], the selection counts through the rows of the pool's blocks, laid end to end.
    """
    look_up = selected_slots_triton if dispatch.runs_triton(selection) else selected_slots_torch
    return look_up(pages, selection, pool, pool_block)


def window_slots_torch(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    indices = pages.positions[:, None] + torch.arange(1 - window, 1, dtype=torch.int32, device=pages.table.device)
    return pages.slots(indices if floors is None else torch.where(indices >= floors[:, None], indices, -1))


def selected_slots_torch(
    pages: Pages, selection: Tensor, pool: Tensor | None, pool_block: int
) -> tuple[Tensor, Tensor]:
    if pool is not None:
        blocks = pool.gather(1, selection.clamp(min=0).long() // pool_block)
        selection = torch.where(selection >= 0, blocks * pool_block + selection % pool_block, -1)
    return selection, pages.slots(selection)


def window_slots_triton(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    slots = pages.table.new_empty(len(pages.positions), window)
    _window_slots_kernel[(len(slots),)](
        *(pages.table, pages.table.stride(0), pages.sequences, pages.positions, floors, slots),
        *(pages.block_rows, window, next_power_of_2(window)),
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
    )
    return indices, slots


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
) -> None:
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
) -> None:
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
