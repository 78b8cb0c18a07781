"""RMS normalisation of rows, alone or after a residual sum. Statistics and the gain are applied in float32."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Input, quantise
from baton.kernels.norm.rms.reference import add_rms_norm_torch, rms_norm_torch
from baton.kernels.norm.rms.triton_kernel import add_rms_norm_triton, rms_norm_triton, rounded_rms_norm_triton

__all__ = ["add_rms_norm", "rms_norm", "rounded_rms_norm"]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise x [T, width], whose rows may be strided. The result is contiguous."""
    return (rms_norm_triton if dispatch.runs_triton(x) else rms_norm_torch)(x, weight, eps)


def rounded_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Input:
    """`rms_norm` and `quantise`."""
    if dispatch.runs_triton(x):
        return rounded_rms_norm_triton(x, weight, eps)
    normed = rms_norm_torch(x, weight, eps)
    return Input(normed, quantise(normed))


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm of x + residual, and that sum. The inputs are left as they are.

    An x of [T, terms, width] is first added up in order, in float32, and rounded. That saves a mixture of experts the
    launch of `combine`.
    """
    return (add_rms_norm_triton if dispatch.runs_triton(x) else add_rms_norm_torch)(x, residual, weight, eps)
