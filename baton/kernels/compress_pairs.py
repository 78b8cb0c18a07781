"""Pools each pair of tokens into one normalised latent, with a softmax gate for every channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.rms_norm import rms_norm_torch


def compress_pairs(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    """Latents [T, width] in the gain's dtype: a pair's is at its odd position, and even positions get zeros.

    `inputs` is float32 [T, 2 * width], each token's value and then its gate. `sequences` [T] tells sequences apart.
    Every even position is saved in `openers[slot // 2]`, where a later step that starts mid-pair finds it.
    """
    compress = compress_pairs_triton if dispatch.runs_triton(inputs) else compress_pairs_torch
    return compress(inputs, gain, eps, positions, sequences, slots, openers)


def compress_pairs_torch(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    closes = positions % 2 == 1
    openers[slots[~closes] // 2] = inputs[~closes]
    values, gates = torch.stack([openers[slots[closes] // 2], inputs[closes]]).chunk(2, -1)
    latents = gain.new_zeros(len(inputs), len(gain))
    latents[closes] = rms_norm_torch((gates.softmax(0) * values).sum(0), gain, eps).to(gain.dtype)
    return latents


def compress_pairs_triton(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    latents = gain.new_empty(len(inputs), len(gain))
    _compress_pairs_kernel[(len(inputs),)](inputs, gain, eps, positions, sequences, slots, openers, latents, len(gain))
    return latents


@triton.jit(do_not_specialize=["positions", "sequences", "slots"])
def _compress_pairs_kernel(
    inputs: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    openers: tl.tensor,
    latents: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    own = inputs + token * 2 * WIDTH
    opener = openers + (tl.load(slots + token) // 2).to(tl.int64) * 2 * WIDTH
    value, gate = tl.load(own + columns), tl.load(own + WIDTH + columns)
    latent = tl.zeros((WIDTH,), tl.float32)
    if tl.load(positions + token) % 2 == 0:
        tl.store(opener + columns, value)
        tl.store(opener + WIDTH + columns, gate)
    else:
        # An opener in this very step may not have been saved yet.
        if tl.load(sequences + token - 1, token > 0, -1) == tl.load(sequences + token):
            opener = own - 2 * WIDTH
        opener_gate = tl.load(opener + WIDTH + columns)
        peak = tl.maximum(gate, opener_gate)
        weight, opener_weight = tl.exp(gate - peak), tl.exp(opener_gate - peak)
        pooled = (weight * value + opener_weight * tl.load(opener + columns)) / (weight + opener_weight)
        latent = pooled * tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + eps) * tl.load(gain + columns).to(tl.float32)
    tl.store(latents + token * WIDTH + columns, latent)
