"""Routed SwiGLU experts with FP4 weights.

A *pair* is one token's visit to one expert, numbered token * top_k + rank. Pairs are sorted by expert and cut into
tiles. Weights are the left operand of each product, because only that one may come from registers, and because a
tile can then be as few as 16 tokens.

A stack may hold only some of the experts that tokens choose `among`. A pair that it does not serve has the id after its
last expert's. Such a pair joins no tile, and its output is left unwritten.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Rows
from baton.kernels.moe.fp4.operands import Fp4Experts
from baton.kernels.moe.fp4.reference import fp4_moe_torch
from baton.kernels.moe.fp4.triton_kernel import fp4_moe_triton

__all__ = ["Fp4Experts", "fp4_moe"]


def fp4_moe(x: Rows, chosen: Tensor, weights: Tensor, experts: Fp4Experts, among: int | None = None) -> Tensor:
    """Every pair's weighted output, [T, top_k, D], given int32 experts and float32 weights of shape [T, top_k]."""
    if dispatch.runs_triton(chosen):
        return fp4_moe_triton(x, chosen, weights, experts, among)
    return fp4_moe_torch(x, chosen, weights, experts)
