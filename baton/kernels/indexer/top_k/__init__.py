"""Deterministic top-k over ragged rows.

The k best scores lie in the k groups with the best maxima, ties included. So one kernel builds a tree of maxima, eight
to a node, and another walks down it, never holding more than 8k candidates: any length takes one read of the row.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.indexer.top_k.operands import Scores
from baton.kernels.indexer.top_k.reference import top_k_torch
from baton.kernels.indexer.top_k.triton_kernel import top_k_triton

__all__ = ["Scores", "top_k"]


def top_k(scores: Scores, k: int) -> Tensor:
    """Int32 [T, k]: the indices of each row's best scores in ascending order, then -1. The lowest index wins a tie."""
    return (top_k_triton if dispatch.runs_triton(scores.values) else top_k_torch)(scores, k)
