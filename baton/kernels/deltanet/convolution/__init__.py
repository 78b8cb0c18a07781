"""From a layer's projection to the delta rule's inputs: convolution, SiLU, unit queries and keys, and the gates."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.deltanet.convolution.operands import Convolution
from baton.kernels.deltanet.convolution.reference import convolve_torch
from baton.kernels.deltanet.convolution.triton_kernel import convolve_triton
from baton.kernels.deltanet.step import Step

__all__ = ["Convolution", "convolve"]


def convolve(projected: Tensor, weights: Convolution, recent: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """By row: queries, keys and values [rows, channels], and float32 strengths and log decays [rows, 2, value heads].

    Without `weights.decay_rate`, the second result is the inputs after the channels, unchanged and with strided rows.
    `projected` is [T, inputs], and its rows may be strided. `recent` is the inputs' part of the snapshots,
    [blocks, taps - 1 + max_drafts, inputs]. This writes it, and `step.reached`.
    """
    return (convolve_triton if dispatch.runs_triton(projected) else convolve_torch)(projected, weights, recent, step)
