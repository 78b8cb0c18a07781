"""x @ W.T for an E4M3 matrix with power-of-two scales."""

from __future__ import annotations

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.fp8.operands import Fp8Matrix
from baton.kernels.gemm.fp8.reference import fp8_linear_torch
from baton.kernels.gemm.fp8.triton_kernel import fp8_linear_triton

__all__ = ["Fp8Matrix", "fp8_linear"]


def fp8_linear(x: Rows, matrix: Fp8Matrix) -> Tensor:
    """[T, groups * K] -> [T, N]."""
    return fp8_linear_triton(x, matrix) if dispatch.runs_triton(x.values) else fp8_linear_torch(x, matrix)
