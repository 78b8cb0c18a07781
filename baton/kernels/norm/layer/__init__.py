"""Layer normalisation of rows. Statistics, the gain and the bias are applied in float32."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.norm.layer.reference import layer_norm_torch
from baton.kernels.norm.layer.triton_kernel import layer_norm_triton

__all__ = ["layer_norm"]


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise x [T, a power of two], whose rows may be strided. The result is contiguous."""
    return (layer_norm_triton if dispatch.runs_triton(x) else layer_norm_torch)(x, gain, bias, eps)
