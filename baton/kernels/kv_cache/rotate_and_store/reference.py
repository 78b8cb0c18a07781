"""The reference in plain torch, which also serves on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.gemm.activations.operands import E4M3_MAX
from baton.kernels.kv_cache.rotate_and_store.operands import HeadNorms


def rotate_and_store_torch(
    qkv: Tensor, turns: Tensor, norms: HeadNorms | None, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    kv_heads, head_dim = keys.shape[2:]
    heads = qkv.unflatten(1, (-1, head_dim))
    rotary = heads[:, :-kv_heads].float()
    if norms is not None:
        rotary = F.rms_norm(rotary, (head_dim,), eps=norms.eps)
        rotary[:, :-kv_heads] *= norms.query
        rotary[:, -kv_heads:] *= norms.key
    turned = torch.complex(*rotary.chunk(2, dim=2)).mul_(turns[:, None])
    rotary = torch.cat([turned.real, turned.imag], dim=2)
    for cache, rows in ((keys, rotary[:, -kv_heads:]), (values, heads[:, -kv_heads:])):
        if cache.dtype == torch.float8_e4m3fn:
            rows = rows.clamp(-E4M3_MAX.value, E4M3_MAX.value)
        cache.flatten(0, 1)[slots] = rows.to(cache.dtype)
    return rotary[:, :-kv_heads].to(qkv.dtype)
