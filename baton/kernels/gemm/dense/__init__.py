"""x @ W.T for a matrix of plain floats.

On a GPU every output is one sum along the inputs, in order, so a row's bits do not depend on the rows beside it. cuBLAS
chooses how to split that sum by the number of rows.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.dense.operands import DenseMatrix
from baton.kernels.gemm.dense.reference import dense_linear_torch
from baton.kernels.gemm.dense.triton_kernel import dense_linear_triton

__all__ = ["DenseMatrix", "dense_linear"]


def dense_linear(x: Tensor, matrix: DenseMatrix, *, float32: bool = False) -> Tensor:
    """[T, K] or [T, groups, K] -> [T, N], in x's type unless `float32`. Output slice g is made from input g."""
    return (dense_linear_triton if dispatch.runs_triton(x) else dense_linear_torch)(x, matrix, float32)
