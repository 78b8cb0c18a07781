"""The types and constants that the reference and the kernels share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.sizes import cdiv

ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class Scores:
    """Row t holds `lengths[t]` scores, followed by anything."""

    values: Tensor  # float32 [T, a multiple of 16]
    lengths: Tensor  # int32 [T]

    @staticmethod
    def empty(tokens: int, longest: int, device: torch.device) -> "Scores":
        width = cdiv(max(1, longest), ROW_ALIGNMENT) * ROW_ALIGNMENT
        values = torch.empty(tokens, width, dtype=torch.float32, device=device)
        return Scores(values, torch.empty(tokens, dtype=torch.int32, device=device))

    def masked(self) -> Tensor:
        """The values, with minus infinity past each row's length."""
        columns = torch.arange(self.values.shape[1], device=self.values.device)
        return self.values.masked_fill(columns >= self.lengths[:, None], -torch.inf)
