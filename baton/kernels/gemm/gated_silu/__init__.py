"""SiLU(gate) * up, for a fused gate and up projection."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.gated_silu.reference import gated_silu_torch
from baton.kernels.gemm.gated_silu.triton_kernel import gated_silu_triton

__all__ = ["gated_silu"]


def gated_silu(gate_up: Tensor) -> Tensor:
    """[T, 2 * width], gate first, to [T, width]. Computed in float32 and rounded once."""
    return (gated_silu_triton if dispatch.runs_triton(gate_up) else gated_silu_torch)(gate_up)
