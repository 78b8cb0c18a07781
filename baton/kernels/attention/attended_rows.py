"""Which cached rows each token attends to: those on a list, or all that its sequence has finished."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages


@dataclass(frozen=True)
class Listed:
    rows: Rows
    slots: Tensor  # contiguous int32 [T, n]; a negative entry, anywhere in a list, means no row
    ended: bool = False  # the first negative entry ends a list, and work follows its length

    @property
    def longest(self) -> int:
        return self.slots.shape[1]

    def all_slots(self) -> Tensor:
        return self.slots.masked_fill((self.slots < 0).cumsum(1) > 0, -1) if self.ended else self.slots


@dataclass(frozen=True)
class Paged:
    """A token at position p sees rows `first` to (p + 1) // ratio, exclusive. Work follows the positions."""

    rows: Rows
    pages: Pages
    ratio: int
    longest: int  # no token sees more
    spacing: int = 1  # a row whose tokens fill this many blocks lies in the last of them
    first: int = 0

    @property
    def layout(self) -> tuple[int, int, int, int]:
        """One constant argument for kernels."""
        return self.pages.block_rows, self.ratio, self.spacing, self.first

    def all_slots(self) -> Tensor:
        lengths = (self.pages.positions[:, None] + 1) // self.ratio
        indices = torch.arange(max(1, int(lengths.max())), dtype=torch.int32, device=lengths.device)
        seen = (indices >= self.first) & (indices < lengths)
        return self.pages.slots(torch.where(seen, (indices + 1) * self.spacing - 1, -1))


def history_operands(history: Listed | Paged | None) -> tuple[Any, ...]:
    """For kernels: values, scales, lists or a block table, its stride, sequences, a list's length, and `layout`."""
    if history is None:
        return None, None, None, None, None, 0, None
    rows = history.rows.values, history.rows.scales
    if isinstance(history, Listed):
        return *rows, history.slots, None, None, history.longest, None
    return *rows, history.pages.table, history.pages.table.stride(0), history.pages.sequences, 0, history.layout
