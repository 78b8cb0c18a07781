"""Manifold-constrained hyper-connections (mHC): four residual streams, gated and mixed around every sublayer.

A sublayer's output is mixed in only when the next sublayer reads, so the streams are read and written once a sublayer.
That pass is split over columns and leaves partial sums. A second kernel adds them up in a fixed order, then
normalises the sublayer's input and turns the projection into gates.

A sublayer reads through the gates of the one before it, or through its own. Only the second kernel knows those.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Input
from baton.kernels.mhc.operands import MhcWeights, Streams, split_projection
from baton.kernels.mhc.reference import enter_sublayer_torch, mix_streams_torch
from baton.kernels.mhc.triton_kernel import enter_sublayer_triton, mix_streams_triton

__all__ = ["MhcWeights", "Streams", "enter_sublayer", "mix_streams", "split_projection"]


def mix_streams(streams: Streams) -> tuple[Tensor, Tensor]:
    """The streams' values with any pending output mixed in, and their sum [T, width] under the read gates."""
    return (mix_streams_triton if dispatch.runs_triton(streams.values) else mix_streams_torch)(streams)


def enter_sublayer(streams: Streams, weights: MhcWeights) -> tuple[Input, Streams]:
    """A sublayer's normalised input [T, width], and the mixed streams with that sublayer's gates."""
    return (enter_sublayer_triton if dispatch.runs_triton(streams.values) else enter_sublayer_torch)(streams, weights)
