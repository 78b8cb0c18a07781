"""Routed SwiGLU experts with unquantised weights. Pairs are numbered, sorted and tiled as in `fp4_moe`."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.moe.plain.operands import Experts
from baton.kernels.moe.plain.reference import plain_moe_torch
from baton.kernels.moe.plain.triton_kernel import plain_moe_triton

__all__ = ["Experts", "plain_moe"]


def plain_moe(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, among: int | None = None) -> Tensor:
    """Every pair's weighted output [T, k, hidden], given contiguous int32 ids and float32 weights [T, k]."""
    if dispatch.runs_triton(x):
        return plain_moe_triton(x, chosen, weights, experts, among)
    return plain_moe_torch(x, chosen, weights, experts)
