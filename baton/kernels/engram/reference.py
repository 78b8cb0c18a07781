"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.engram.operands import MIN_MATCH, NON_NEGATIVE, SCALE_BLOCK, NgramHash


def hash_ngrams_torch(
    ids: Tensor, block_table: Tensor, rows: Tensor, positions: Tensor, constants: NgramHash
) -> Tensor:
    longest, block_tokens = constants.multipliers.shape[1], ids.shape[1]
    earlier = positions[:, None] - torch.arange(longest, device=ids.device)
    clamped = earlier.clamp(min=0)
    recent = ids[block_table[rows[:, None], clamped // block_tokens], clamped % block_tokens]
    padded = ((earlier < 0) | (recent < 0)).cumsum(1) > 0
    products = recent.masked_fill(padded, constants.pad_id) * constants.multipliers[:, None]
    for age in range(1, longest):
        products[..., age] ^= products[..., age - 1]
    hashes = products[..., 1:].repeat_interleave(constants.primes.shape[1] // (longest - 1), 2)
    return (hashes & NON_NEGATIVE.value) % constants.primes[:, None] + constants.offsets[:, None]


def gather_rows_torch(table: Tensor, scales: Tensor, addresses: Tensor, dtype: torch.dtype) -> Tensor:
    values = table.view(torch.uint8)[addresses].view(torch.float8_e4m3fn).float().unflatten(2, (-1, SCALE_BLOCK))
    return (values * scales[addresses].view(torch.float8_e8m0fnu).float()[..., None]).flatten(1).to(dtype)


def add_gated_value_torch(streams: Tensor, keys_value: Tensor, gain: Tensor, eps: float) -> Tensor:
    x, width = streams.float(), streams.shape[2]
    keys, value = keys_value.float().unflatten(1, (-1, width)).split([len(gain), 1], 1)
    match = (x * gain * keys).sum(2) * torch.rsqrt(x.square().mean(2) + eps) * torch.rsqrt(keys.square().mean(2) + eps)
    root = (match.abs() * width**-0.5).clamp(min=MIN_MATCH.value).sqrt().copysign(match)
    return (x + root.sigmoid()[..., None] * value).to(streams.dtype)
