"""Starts, narrows and ends mHC's residual streams, and loads a sublayer's mHC weights."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.mhc import MhcWeights, Streams, mix_streams, split_projection
from baton.kernels.mhc.reference import STREAMS
from baton.kernels.mhc.triton_kernel import GATES
from baton.models.base import ModelSource


def load_mhc(
    source: ModelSource,
    prefix: str,
    sublayer: str,
    *,
    width: int,
    norm_eps: float,
    gate_eps: float,
    rounds: int,
    norm: str = "",
) -> MhcWeights:
    """The weights around `sublayer` ("attn" or "ffn") of the layer named `prefix`, its input norm included.

    `norm` is that norm's name within the layer, if it is not DeepSeek's.
    """
    read, name = source.weights.read, f"{prefix}.hc_{sublayer}"
    projection = read(f"{name}_fn", (GATES, STREAMS * width), torch.float32, std=(STREAMS * width) ** -0.5)
    return MhcWeights(
        projection=split_projection(projection, source.dtype),
        # With random weights, weak write gates keep a deep random model's streams near unit size, and its tokens
        # distinct.
        bias=read(f"{name}_base", (GATES,), torch.float32, mean=-2),
        scales=read(f"{name}_scale", (3,), torch.float32, mean=0.25),
        norm_gain=read(f"{prefix}.{norm or sublayer + '_norm'}.weight", (width,), source.dtype, mean=1),
        norm_eps=norm_eps,
        gate_eps=gate_eps,
        sinkhorn_rounds=rounds,
    )


def load_head_mhc(source: ModelSource, prefix: str, *, width: int, norm_eps: float, gate_eps: float) -> MhcWeights:
    """A learnt collapse of the streams and the norm after it, as a sublayer that only reads. `prefix` may be empty."""
    read, unused = source.weights.read, GATES - STREAMS
    projection = read(f"{prefix}hc_head_fn", (STREAMS, STREAMS * width), torch.float32, std=(STREAMS * width) ** -0.5)
    return MhcWeights(
        projection=split_projection(pad(projection, (0, 0, 0, unused)), source.dtype),
        bias=pad(read(f"{prefix}hc_head_base", (STREAMS,), torch.float32), (0, unused)),
        scales=pad(read(f"{prefix}hc_head_scale", (1,), torch.float32, mean=0.25), (0, 2)),
        norm_gain=read(f"{prefix}norm.weight", (width,), source.dtype, mean=1),
        norm_eps=norm_eps,
        gate_eps=gate_eps,
        sinkhorn_rounds=1,
        reads_own_gates=True,
    )


def start_streams(embeddings: Tensor) -> Streams:
    """From an embedding [T, width] for all streams, or [T, STREAMS, width]. The read gates pick stream 0."""
    gates = embeddings.new_zeros(len(embeddings), GATES, dtype=torch.float32)
    gates[:, 0].fill_(1)
    return Streams(embeddings if embeddings.ndim == 3 else embeddings[:, None].repeat(1, STREAMS, 1), gates)


def select_tokens(streams: Streams, select: Callable[[Tensor], Tensor]) -> Streams:
    values, gates, pending = streams
    return Streams(select(values), select(gates), None if pending is None else select(pending))


def collapse_streams(streams: Streams) -> Tensor:
    """The hidden states [T, width] after the last sublayer."""
    return mix_streams(streams)[1]


def average_streams(streams: Streams) -> Tensor:
    """The same, for a model that ends in the streams' plain mean. It overwrites the read gates."""
    streams.gates[:, :STREAMS].fill_(1 / STREAMS)
    return collapse_streams(streams)
