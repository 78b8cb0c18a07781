"""Causal grouped-query attention over a paged cache, for batches that mix prefill chunks and decodes."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.attention.paged.launch import paged_attention_triton
from baton.kernels.attention.paged.operands import PagedSequences
from baton.kernels.attention.paged.reference import paged_attention_torch

__all__ = ["PagedSequences", "paged_attention"]


def paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, sequences: PagedSequences, sinks: Tensor | None = None
) -> Tensor:
    """Attend from `queries` [T, heads, head_dim] to every position up to each one's own, scaled by head_dim ** -0.5.

    The caches are contiguous [blocks, block_tokens, kv_heads, head_dim], and already hold this step's tokens.
    They are in the queries' dtype, or in E4M3.
    `sinks`, float32 [heads], are unscaled logits that join each head's softmax and have no value.
    """
    run = paged_attention_triton if dispatch.runs_triton(queries) else paged_attention_torch
    return run(queries, keys, values, sequences, sinks)
