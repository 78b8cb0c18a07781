"""Pools each finished group of tokens into one row, with a softmax gate for every channel.

A token's inputs are [values, gates]. Where groups overlap, each of those has two halves: the first counts towards the
next group, and the second towards the token's own.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.pool_groups.reference import pool_groups_torch
from baton.kernels.kv_cache.pool_groups.triton_kernel import pool_groups_triton
from baton.kernels.kv_cache.slot_lists import Pages

__all__ = ["pool_groups"]


def pool_groups(inputs: Tensor, gate_bias: Tensor, halves: int, pages: Pages, slots: Tensor, pending: Tensor) -> Tensor:
    """Float32 [T, width], of which only the rows of tokens that end a group are set.

    `inputs` is contiguous float32 [T, 2 * halves * width], and `gate_bias` [ratio, halves * width] goes by a token's
    place in its group. Inputs are saved in `pending[slots]`, where a later step finds them through `pages`.
    """
    pool = pool_groups_triton if dispatch.runs_triton(inputs) else pool_groups_torch
    return pool(inputs, gate_bias, halves, pages, slots, pending)
