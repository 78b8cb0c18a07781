"""The types that the reference and the kernels share."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.sizes import cdiv


class RoutedTokens(NamedTuple):
    x: Rows  # with one scale for a row, or none
    chosen: Tensor  # int32 [T, top_k]
    weights: Tensor  # float32 [T, top_k]

    def as_words(self) -> list[Tensor]:
        """The parts of a packed row, in order."""
        parts = self.x.values, self.chosen, self.weights, self.x.scales
        return [part.contiguous().view(torch.int32) for part in parts if part is not None]

    def new_packed(self) -> Tensor:
        return self.chosen.new_empty(len(self.chosen), 4 * cdiv(sum(part.shape[1] for part in self.as_words()), 4))

    def new_empty(self, count: int) -> "RoutedTokens":
        def resized(part: Tensor) -> Tensor:
            return part.new_empty(count, part.shape[1])

        values, scales, dtype = self.x
        x = Rows(resized(values), None if scales is None else resized(scales), dtype)
        return RoutedTokens(x, resized(self.chosen), resized(self.weights))
