"""From a fused QKV product to attention's inputs: per-head norms, rotary positions, and the write to the cache."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.rotate_and_store.operands import HeadNorms
from baton.kernels.kv_cache.rotate_and_store.reference import rotate_and_store_torch
from baton.kernels.kv_cache.rotate_and_store.triton_kernel import rotate_and_store_triton

__all__ = ["HeadNorms", "rotate_and_store"]


def rotate_and_store(
    qkv: Tensor, turns: Tensor, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """Write each token's key and value to its slot, and return the queries [T, heads, head_dim].

    `qkv` is [T, (heads + 2 * kv_heads) * head_dim], where rows may be strided and heads may be 0.
    The caches are [blocks, block_tokens, kv_heads, head_dim], in the dtype of `qkv` or in E4M3, which saturates.
    `turns` is complex64 [T, head_dim / 2]: entry i multiplies a head's (x[i], x[i + head_dim / 2]).
    """
    run = rotate_and_store_triton if dispatch.runs_triton(qkv) else rotate_and_store_torch
    return run(qkv, turns, norms, keys, values, slots)
