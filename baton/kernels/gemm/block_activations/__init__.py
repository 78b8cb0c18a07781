"""Activations rounded to E4M3 with a power-of-two scale for each 128 channels, alone or after a SwiGLU."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_activations.reference import quantise_blocks_torch
from baton.kernels.gemm.block_activations.triton_kernel import quantise_blocks_triton

__all__ = ["quantise_blocks"]


def quantise_blocks(x: Tensor, swiglu_limit: float | None = None) -> Rows:
    """Round x [T, width] or, given a limit, the SwiGLU of x = [gate, up]. A width past 128 is a multiple of it."""
    return (quantise_blocks_triton if dispatch.runs_triton(x) else quantise_blocks_torch)(x, swiglu_limit)
