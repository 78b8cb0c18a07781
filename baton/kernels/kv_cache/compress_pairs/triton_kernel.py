"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await


def compress_pairs_triton(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    latents = gain.new_empty(len(inputs), len(gain))
    _compress_pairs_kernel[(len(inputs),)](
        inputs,
        gain,
        eps,
        positions,
        sequences,
        slots,
        openers,
        latents,
        len(gain),
        **dependent_launch.options(gain.device),
    )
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
    USE_PDL: tl.constexpr,
) -> None:
    release_then_await(USE_PDL)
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
        # If the pair's first token is in this step, read it from the inputs: its program may not have saved it yet.
        if tl.load(sequences + token - 1, token > 0, -1) == tl.load(sequences + token):
            opener = own - 2 * WIDTH
        opener_gate = tl.load(opener + WIDTH + columns)
        peak = tl.maximum(gate, opener_gate)
        weight, opener_weight = tl.exp(gate - peak), tl.exp(opener_gate - peak)
        pooled = (weight * value + opener_weight * tl.load(opener + columns)) / (weight + opener_weight)
        latent = pooled * tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + eps) * tl.load(gain + columns).to(tl.float32)
    tl.store(latents + token * WIDTH + columns, latent)
