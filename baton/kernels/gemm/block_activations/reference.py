"""The reference in plain torch, which also serves on a CPU."""

from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.reference import quantise_torch, swiglu_torch
from baton.kernels.gemm.block_activations.operands import BLOCK
from baton.kernels.sizes import cdiv


def quantise_blocks_torch(x: Tensor, swiglu_limit: float | None = None) -> Rows:
    rows = x if swiglu_limit is None else swiglu_torch(x.float(), swiglu_limit, rounded=False).values
    return quantise_torch(rows, cdiv(rows.shape[1], BLOCK.value))._replace(dtype=x.dtype)
