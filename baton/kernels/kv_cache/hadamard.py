"""The orthonormal Sylvester-Hadamard transform of rows, which evens out their channels before rounding.

Both forms add in the same order, so that they round to the same codes. Other kernels fuse it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def hadamard_torch(rows: Tensor) -> Tensor:
    width = rows.shape[-1]
    for stage in range(width.bit_length() - 1):
        first, second = rows.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        rows = torch.stack([first + second, first - second], -2).flatten(-3)
    return rows * width**-0.5


@triton.jit
def hadamard(rows: tl.tensor) -> tl.tensor:
    """Float32 rows [N, width], at most 1,024 wide."""
    COUNT: tl.constexpr = rows.shape[0]
    WIDTH: tl.constexpr = rows.shape[1]
    is_first = tl.arange(0, 2)[None, :, None] == 0
    for stage in tl.static_range(10):
        if (1 << stage) < WIDTH:
            pairs = tl.reshape(rows, (COUNT * WIDTH // (2 << stage), 2, 1 << stage))
            sums = tl.sum(pairs, 1, keep_dims=True)
            differences = tl.sum(tl.where(is_first, pairs, -pairs), 1, keep_dims=True)
            rows = tl.reshape(tl.where(is_first, sums, differences), (COUNT, WIDTH))
    return rows * WIDTH**-0.5
