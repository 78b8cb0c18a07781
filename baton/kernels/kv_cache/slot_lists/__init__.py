"""Turns the rows that each token attends to into physical slots. A negative entry means no row."""

from __future__ import annotations

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.slot_lists.operands import Pages, span_slots
from baton.kernels.kv_cache.slot_lists.reference import pooled_slots_torch, selected_slots_torch, window_slots_torch
from baton.kernels.kv_cache.slot_lists.triton_kernel import (
    pooled_slots_triton,
    selected_slots_triton,
    window_slots_triton,
)

__all__ = ["Pages", "pooled_slots", "selected_slots", "span_slots", "window_slots"]


def window_slots(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    """[T, window]: the positions up to each token's own, oldest first, leaving out any below its floor."""
    return (window_slots_triton if dispatch.runs_triton(pages.table) else window_slots_torch)(pages, window, floors)


def selected_slots(pages: Pages, selection: Tensor, pool: Tensor | None, pool_block: int) -> tuple[Tensor, Tensor]:
    """The row indices and the slots of a selection [T, K].

    With a pool [T, blocks], the selection counts through the rows of the pool's blocks, laid end to end.
    """
    look_up = selected_slots_triton if dispatch.runs_triton(selection) else selected_slots_torch
    return look_up(pages, selection, pool, pool_block)


def pooled_slots(pages: Pages, groups: Tensor, ratio: int, first: int) -> Tensor:
    """[T, (K + 1) * ratio]: the tokens of each token's `groups` [T, K], then those of its unfinished group.

    `groups` is a `top_k` of the finished groups of `ratio` tokens. Positions below `first` leave holes.
    """
    return (pooled_slots_triton if dispatch.runs_triton(groups) else pooled_slots_torch)(pages, groups, ratio, first)
