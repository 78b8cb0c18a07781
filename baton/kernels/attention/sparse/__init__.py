"""Attention of all heads over listed cache rows, each of which is both key and value.

Queries are rotated to their positions on the way in, and outputs are rotated back.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.sparse.reference import sparse_attention_torch
from baton.kernels.attention.sparse.triton_kernel import attend_triton, sparse_attention_triton
from baton.kernels.gemm.activations import Rows, quantise

__all__ = ["rounded_sparse_attention", "sparse_attention"]


def sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | Paged | None,
    *,
    query_eps: float | None = None,
) -> Tensor:
    """Outputs for contiguous queries [T, heads, width]. One softmax covers all rows and the float32 sinks [heads].

    With `query_eps`, each head's query is RMS-normalised first. Only the window's list may be `ended`.
    """
    attend = sparse_attention_triton if dispatch.runs_triton(queries) else sparse_attention_torch
    return attend(queries, sinks, rotary, positions, window, history, query_eps=query_eps)


def rounded_sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | Paged | None,
    *,
    groups: int,
    query_eps: float | None = None,
) -> Rows:
    """`sparse_attention` and `quantise`, with a scale for each of so many `groups` of heads."""
    operands = queries, sinks, rotary, positions, window, history
    if not dispatch.runs_triton(queries):
        return quantise(sparse_attention_torch(*operands, query_eps=query_eps).flatten(1), groups)
    rows = attend_triton(*operands, query_eps, groups)
    return quantise(rows.values, groups) if rows.scales is None else rows
