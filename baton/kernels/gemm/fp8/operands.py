"""The types and constants that the reference and the kernels share."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.gemm.block_scales import SCALE_BLOCK, powers_of_two, without_empty_blocks

# Folding rounds only what falls below E4M3's normal range. At this span that is off by at most 2^-10 of its block's
# peak, which is 1/32 of the rounding that the peak itself carries.
MAX_FOLDED_SPAN = 7


@dataclass(frozen=True)
class Fp8Matrix:
    values: Tensor  # E4M3 [N, K]
    scales: Tensor  # folded: float32 [N]; otherwise E8M0 bytes [N, K / 32]
    groups: int  # output slice g is made from input slice g

    @classmethod
    def pack(cls, values: Tensor, exponents: Tensor, groups: int = 1, *, fold: bool) -> Fp8Matrix:
        """From E4M3 [N, K] and E8M0 bytes [N, K / 32]. Scales that span too wide a range are left unfolded."""
        if fold:
            blocks = values.unflatten(1, (-1, SCALE_BLOCK))
            live = without_empty_blocks(exponents, (blocks.view(torch.uint8) & 0x7F).amax(2) == 0)
            largest = live.amax(1, keepdim=True)
            if (largest - live).max() <= MAX_FOLDED_SPAN:
                shifted = blocks.half().mul_(powers_of_two(127 - (largest - live)).half()[:, :, None])
                return cls(shifted.flatten(1).to(values.dtype), powers_of_two(largest[:, 0]), groups)
        return cls(values, exponents, groups)

    @property
    def folded(self) -> bool:
        """A folded matrix takes quantised rows, and any other takes unrounded ones."""
        return self.scales.ndim == 1

    @functools.cached_property
    def dequantised(self) -> Tensor:
        scales = self.scales[:, None] if self.folded else powers_of_two(self.scales).repeat_interleave(SCALE_BLOCK, 1)
        return self.values.float() * scales
