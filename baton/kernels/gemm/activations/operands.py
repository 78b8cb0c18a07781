"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from baton.kernels.gemm.spare_rows import empty_rows

E4M3_MAX = tl.constexpr(448.0)
LEAST_PEAK = tl.constexpr(1e-4)


class Rows(NamedTuple):
    values: Tensor  # [T, groups * K]: E4M3, or unrounded when there are no scales
    scales: Tensor | None  # float32 [T, groups]
    dtype: torch.dtype  # of the product

    @classmethod
    def unrounded(cls, x: Tensor) -> "Rows":
        return cls(x if x.stride(1) == 1 else x.contiguous(), None, x.dtype)

    @classmethod
    def empty_like(cls, x: Tensor) -> "Rows":
        """Room for x, rounded in one group."""
        return cls(
            empty_rows(x, *x.shape, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32), x.dtype
        )

    def dequantised(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        return (self.values.float().unflatten(1, (self.scales.shape[1], -1)) * self.scales[:, :, None]).flatten(1)


class Input(NamedTuple):
    """A layer's input. The kernel that made it may have rounded it too, which saves a launch."""

    values: Tensor
    rounded: Rows | None = None
