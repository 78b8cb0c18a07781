"""Adds up one term from each rank."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.rank_sum.reference import rank_sum_torch
from baton.kernels.rank_sum.triton_kernel import rank_sum_triton

__all__ = ["rank_sum"]


def rank_sum(terms: Tensor, last: Tensor | None = None) -> Tensor:
    """terms[0] + terms[1] + ... + last, from left to right in float32, and rounded once. Both are contiguous."""
    return (rank_sum_triton if dispatch.runs_triton(terms) else rank_sum_torch)(terms, last)
