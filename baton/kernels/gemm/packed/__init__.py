"""Products of unrounded rows with weights of 4 or 8 bits: one matrix, or routed SwiGLU experts.

Each weight is widened in registers to the value that dequantising would give it in the rows' dtype. Pairs are numbered,
sorted and tiled as in `fp4_moe`.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.packed.operands import PackedExperts, PackedStack
from baton.kernels.gemm.packed.reference import packed_linear_torch, packed_moe_torch
from baton.kernels.gemm.packed.triton_kernel import packed_linear_triton, packed_moe_triton

__all__ = ["PackedExperts", "PackedStack", "packed_linear", "packed_moe"]


def packed_linear(x: Tensor, matrix: PackedStack) -> Tensor:
    """[T, K] -> [T, N], or to N / 2 if it is gated, for a stack of one."""
    return (packed_linear_triton if dispatch.runs_triton(x) else packed_linear_torch)(x, matrix)


def packed_moe(x: Tensor, chosen: Tensor, weights: Tensor, experts: PackedExperts, among: int | None = None) -> Tensor:
    """Every pair's weighted output [T, top_k, hidden], given int32 ids and float32 weights [T, top_k]."""
    if dispatch.runs_triton(x):
        return packed_moe_triton(x, chosen, weights, experts, among)
    return packed_moe_torch(x, chosen, weights, experts)
