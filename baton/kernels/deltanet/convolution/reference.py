"""The reference in plain torch, which also serves on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.deltanet.convolution.operands import NORM_EPS, Convolution
from baton.kernels.deltanet.step import Step


def convolve_torch(projected: Tensor, weights: Convolution, recent: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    heads, lookback = weights.heads, len(weights.taps) - 1
    blank = recent.new_zeros(recent.shape[1:])
    parts = []
    for span in step.host_spans:
        known = (blank if span.source < 0 else recent[span.source])[: lookback + span.replayed]
        parts += [blank[len(known) :], known, projected[span.token : span.token + span.stop - span.start]]
    stream = torch.cat(parts)

    rows: list[int] = []
    for sequence, (span, targets) in enumerate(zip(step.host_spans, step.host_targets, strict=True)):
        origin = span.token + (sequence + 1) * len(blank) - span.start - lookback  # of the window that ends at 0
        rows += range(origin + span.start - step.max_drafts, origin + span.stop)
        for index, block in targets.items():
            end = min((index + 1) * step.block_tokens, span.stop)
            reached = min(end, span.certain)
            recent[block, : lookback + end - reached] = stream[origin + reached : origin + lookback + end]
            if step.reached is not None:
                step.reached[block] = reached

    windows = torch.tensor(rows, device=stream.device)
    channels, raw_gates = stream.float().tensor_split([heads.channels], 1)
    total = channels.new_zeros(step.row_count, heads.channels)
    for offset, tap in enumerate(weights.taps):
        total[: len(rows)].addcmul_(channels.index_select(0, windows + offset), tap)
    mixed = F.silu(total)
    directions = mixed[:, : 2 * heads.key_count * heads.key_dim].unflatten(1, (-1, heads.key_dim))
    directions *= torch.rsqrt(directions.square().sum(2, keepdim=True) + NORM_EPS.value)
    directions[:, : heads.key_count] *= heads.key_dim**-0.5
    raw_gates = raw_gates.index_select(0, windows + lookback)
    if weights.decay_rate is None or weights.decay_bias is None:
        return mixed.to(projected.dtype), raw_gates.to(projected.dtype)
    strength, decay = raw_gates.chunk(2, 1)
    gates = torch.stack([strength.sigmoid(), -weights.decay_rate * F.softplus(decay + weights.decay_bias)], 1)
    return mixed.to(projected.dtype), gates
