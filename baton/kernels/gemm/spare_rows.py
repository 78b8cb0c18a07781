"""Allocates a product's input with rows to spare after it.

Hopper's copy engine takes about twice as long over a row that lies outside its tensor. So `hopper` reads whole tiles
of tokens wherever the storage has them, and drops the results of the rows that are not the tensor's.
"""

import torch
from torch import Tensor

from baton.kernels.gemm.hopper_tiling import covered_tokens


def empty_rows(like: Tensor, tokens: int, *row: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(covered_tokens(tokens), *row, dtype=dtype)[:tokens]


def with_spare_rows(x: Tensor) -> Tensor:
    """x, and as many of the rows that its tiles cover as its storage holds."""
    last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    spare = (x.untyped_storage().nbytes() // x.itemsize - 1 - last) // max(1, x.stride(0))
    return x.as_strided((min(len(x) + spare, covered_tokens(len(x))), *x.shape[1:]), x.stride())
