"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.gemm.activations import Input
from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.mhc.operands import MhcWeights, Streams
from baton.kernels.norm.rms.reference import rms_norm_torch

STREAMS = 4


def _sinkhorn(mix: Tensor, weights: MhcWeights) -> Tensor:
    """Tokens go last, because a CPU is several times slower at summing short rows."""
    mix, eps = mix.permute(1, 2, 0).contiguous(), mix.new_full((), weights.gate_eps)
    mix.div_(mix.sum(0).add_(eps))
    for _ in range(weights.sinkhorn_rounds - 1):
        mix.div_(mix.sum(1, keepdim=True).add_(eps))
        mix.div_(mix.sum(0).add_(eps))
    return mix.permute(2, 0, 1)


def mix_streams_torch(streams: Streams) -> tuple[Tensor, Tensor]:
    values, gates, pending = streams
    read, write, mix = gates.split([STREAMS, STREAMS, STREAMS * STREAMS], 1)
    if pending is not None:
        written = write[:, :, None] * pending[:, None]
        values = torch.baddbmm(written, mix.unflatten(1, (STREAMS, STREAMS)).mT, values.float()).to(values.dtype)
    return values, torch.bmm(read[:, None], values.float())[:, 0].to(values.dtype)


def enter_sublayer_torch(streams: Streams, weights: MhcWeights) -> tuple[Input, Streams]:
    values, read = mix_streams_torch(streams)
    flat = values.flatten(1).float()
    inverse_rms = torch.rsqrt(flat.square().mean(1, keepdim=True) + weights.norm_eps)
    projected = (weights.projection.float() @ flat.T).sum(0).T * inverse_rms
    logits = projected[:, None] * weights.scales[:, None] + weights.bias
    eps = weights.gate_eps
    mix = _sinkhorn(logits[:, 2, 2 * STREAMS :].unflatten(1, (STREAMS, STREAMS)).softmax(2) + eps, weights)
    gates = [logits[:, 0, :STREAMS].sigmoid() + eps, 2 * logits[:, 1, STREAMS : 2 * STREAMS].sigmoid(), mix.flatten(1)]
    entered = Streams(values, torch.cat(gates, 1))
    if weights.reads_own_gates:
        read = mix_streams_torch(entered)[1]
    normed = rms_norm_torch(read, weights.norm_gain, weights.norm_eps)
    return Input(normed, quantise_torch(normed) if weights.rounds_input else None), entered
