"""The reference in plain torch, which also serves on a CPU."""

from __future__ import annotations

from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.fp8.operands import Fp8Matrix


def fp8_linear_torch(x: Rows, matrix: Fp8Matrix) -> Tensor:
    inputs = x.dequantised().unflatten(1, (matrix.groups, -1)).transpose(0, 1)
    weights = matrix.dequantised.unflatten(0, (matrix.groups, -1))
    return (inputs @ weights.mT).transpose(0, 1).flatten(1).to(x.dtype)
