"""RMS normalisation of each head, times the SiLU or the sigmoid of a gate. Computed in float32 and rounded once."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.norm.gated.reference import gated_norm_torch
from baton.kernels.norm.gated.triton_kernel import gated_norm_triton

__all__ = ["gated_norm"]


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, sigmoid: bool = False) -> Tensor:
    """[T, heads * width] from x [T, heads, width] and `gate`, whose rows may be strided.

    Without a `weight`, x is only gated.
    """
    return (gated_norm_triton if dispatch.runs_triton(x) else gated_norm_torch)(x, gate, weight, eps, sigmoid)
