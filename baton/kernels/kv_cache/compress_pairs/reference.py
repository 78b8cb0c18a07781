"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.norm.rms.reference import rms_norm_torch


def compress_pairs_torch(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    closes = positions % 2 == 1
    openers[slots[~closes] // 2] = inputs[~closes]
    values, gates = torch.stack([openers[slots[closes] // 2], inputs[closes]]).chunk(2, -1)
    latents = gain.new_zeros(len(inputs), len(gain))
    latents[closes] = rms_norm_torch((gates.softmax(0) * values).sum(0), gain, eps).to(gain.dtype)
    return latents
