"""E8M0 scales, one for each 32 weights of a row.

Tensor cores run fastest with no scale inside the sum. So a matrix is *folded* where it can be: a row keeps its largest
scale, and each block's distance below that moves into the exponents of its E4M3 values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

SCALE_BLOCK = 32


def powers_of_two(exponents: Tensor) -> Tensor:
    """E8M0 bytes as float32."""
    return exponents.view(torch.float8_e8m0fnu).float()


def without_empty_blocks(exponents: Tensor, empty: Tensor) -> Tensor:
    """Give all-zero blocks, whose scale is arbitrary, their row's largest, so that they never prevent folding."""
    return torch.where(empty, exponents.masked_fill(empty, 0).amax(-1, keepdim=True), exponents)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)
