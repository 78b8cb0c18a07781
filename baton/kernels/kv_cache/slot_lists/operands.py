"""The types and constants that the reference and the kernels share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor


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


def span_slots(pages: Pages, firsts: Tensor, lasts: Tensor, width: int) -> Tensor:
    """[T, width]: each token's positions from `firsts` to `lasts` inclusive, and then -1."""
    indices = firsts[:, None] + torch.arange(width, dtype=torch.int32, device=firsts.device)
    return pages.slots(torch.where(indices <= lasts[:, None], indices, -1))
