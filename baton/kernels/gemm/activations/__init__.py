"""The left side of an FP8 or FP4 product: rows rounded to E4M3, each with a power-of-two scale."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations.operands import Input, Rows
from baton.kernels.gemm.activations.reference import quantise_torch, swiglu_torch
from baton.kernels.gemm.activations.triton_kernel import quantise_triton, swiglu_triton

__all__ = ["Input", "Rows", "quantise", "swiglu"]


def quantise(x: Tensor, groups: int = 1) -> Rows:
    """Round x [T, groups * K], with one scale for each group of each row."""
    return quantise_triton(x, groups) if dispatch.runs_triton(x) else quantise_torch(x, groups)


def swiglu(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    """silu(min(gate, limit)) * clip(up, ±limit) for both = [gate, up], quantised if `rounded`."""
    return (swiglu_triton if dispatch.runs_triton(both) else swiglu_torch)(both, limit, rounded=rounded)
