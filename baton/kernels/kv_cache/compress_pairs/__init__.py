"""Pools each pair of tokens into one normalised latent, with a softmax gate for every channel."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.compress_pairs.reference import compress_pairs_torch
from baton.kernels.kv_cache.compress_pairs.triton_kernel import compress_pairs_triton

__all__ = ["compress_pairs"]


def compress_pairs(
    inputs: Tensor, gain: Tensor, eps: float, positions: Tensor, sequences: Tensor, slots: Tensor, openers: Tensor
) -> Tensor:
    """Latents [T, width] in the gain's dtype: a pair's is at its odd position, and even positions get zeros.

    `inputs` is float32 [T, 2 * width], each token's value and then its gate. `sequences` [T] tells sequences apart.
    Every even position is saved in `openers[slot // 2]`, where a later step that starts mid-pair finds it.
    """
    compress = compress_pairs_triton if dispatch.runs_triton(inputs) else compress_pairs_torch
    return compress(inputs, gain, eps, positions, sequences, slots, openers)
