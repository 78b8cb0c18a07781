"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.activations.operands import E4M3_MAX
from baton.kernels.gemm.activations.triton_kernel import to_e4m3
from baton.kernels.kv_cache.rotate_and_store.operands import HeadNorms
from baton.kernels.sizes import next_power_of_2


def rotate_and_store_triton(
    qkv: Tensor, turns: Tensor, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    kv_heads, head_dim = keys.shape[2:]
    group = qkv.shape[1] // head_dim // kv_heads - 2
    queries = qkv.new_empty(len(qkv), kv_heads * group, head_dim)
    _rotate_and_store_kernel[(len(qkv) * kv_heads,)](
        qkv,
        torch.view_as_real(turns.contiguous()),
        *(norms or (None, None, 0.0)),
        queries,
        keys,
        values,
        slots,
        STRIDE=qkv.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        HALF=head_dim // 2,
        ROWS=next_power_of_2(group + 2),
        LANES=next_power_of_2(head_dim // 2),
        num_warps=2,
        **dependent_launch.options(qkv.device),
    )
    return queries


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store_kernel(
    qkv: tl.tensor,
    turns: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One token and KV head. The tile's rows are the group's queries, then the key, then the value."""
    release_then_await(USE_PDL)
    token = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = tl.program_id(0) % KV_HEADS
    rows = tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    in_head = lanes < HALF
    is_query, is_key, is_value = rows < GROUP, rows == GROUP, rows == GROUP + 1
    mask = (rows < GROUP + 2) & in_head
    heads = tl.where(is_query, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    source = qkv + token * STRIDE + heads * (2 * HALF) + lanes
    raw_low = tl.load(source, mask, 0).to(tl.float32)
    raw_high = tl.load(source + HALF, mask, 0).to(tl.float32)
    low, high = raw_low, raw_high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        weights = tl.where(is_query, query_norm + lanes, key_norm + lanes)
        low = low * scale * tl.load(weights, mask, 0).to(tl.float32)
        high = high * scale * tl.load(weights + HALF, mask, 0).to(tl.float32)
    cos = tl.load(turns + (token * HALF + lanes) * 2, in_head, 0)
    sin = tl.load(turns + (token * HALF + lanes) * 2 + 1, in_head, 0)
    cached = (tl.load(slots + token).to(tl.int64) * KV_HEADS + kv_head) * (2 * HALF)
    in_queries = queries + (token * GROUP * KV_HEADS + heads) * (2 * HALF)
    in_cache = tl.where(is_key, keys + cached, values + cached)
    turned = tl.where(is_value, raw_low, low * cos - high * sin), tl.where(is_value, raw_high, high * cos + low * sin)
    for half in tl.static_range(2):
        result, channels = turned[half], half * HALF + lanes
        tl.store(in_queries + channels, result, mask & is_query)
        if keys.dtype.element_ty == tl.float8e4nv:
            result = to_e4m3(tl.clamp(result, -E4M3_MAX, E4M3_MAX))
        tl.store(in_cache + channels, result, mask & ~is_query)
