"""Scores blocks of rows for the candidate pool."""

from baton.kernels import dispatch
from baton.kernels.indexer.block_scores.reference import block_scores_torch
from baton.kernels.indexer.block_scores.triton_kernel import block_scores_triton
from baton.kernels.indexer.top_k import Scores

__all__ = ["block_scores"]


def block_scores(scores: Scores, block: int) -> Scores:
    """Each block's best score. A row's last block gets infinity, so that it is always kept."""
    return (block_scores_triton if dispatch.runs_triton(scores.values) else block_scores_torch)(scores, block)
