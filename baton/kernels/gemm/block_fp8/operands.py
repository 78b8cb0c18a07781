"""The types and constants that the reference and the kernels share."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(128)  # a tile's columns


@dataclass(frozen=True)
class BlockStack:
    values: Tensor  # E4M3 [E, N, K]
    scales: Tensor  # float32 [E, N / scale_rows, K / 128], both rounded up
    scale_rows: int = BLOCK.value  # or half of it

    def dequantised(self, index: int) -> Tensor:
        """Float32 [N, K]. Cached on a CPU, where every step needs it."""
        return self._dequantise(index) if self.values.is_cuda else self._all_dequantised[index]

    @functools.cached_property
    def _all_dequantised(self) -> list[Tensor]:
        return [self._dequantise(index) for index in range(len(self.values))]

    def _dequantise(self, index: int) -> Tensor:
        values = self.values[index].float()
        scales = self.scales[index].repeat_interleave(self.scale_rows, 0).repeat_interleave(BLOCK.value, 1)
        return values * scales[: len(values), : values.shape[1]]


class Routes(NamedTuple):
    chosen: Tensor  # int32 [T, top_k]
    order: Tensor | None  # `order` and `tiles` come from `sort_pairs`; without them, each pair is a tile
    tiles: Tensor | None
    tile_pairs: int
