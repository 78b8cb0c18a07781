"""Gumbel-max sampling whose noise depends on (seed, position, token id) alone, and top-k and top-p truncation.

A token's score is logit / max(T, 1) + noise * min(T, 1). That orders tokens as logit / T + noise does, but cannot
overflow, and is the logit itself at T = 0.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sampling.reference import drop_unlikely, sample_torch, truncate
from baton.kernels.sampling.triton_kernel import sample_triton

__all__ = ["drop_unlikely", "sample", "truncate"]


def sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One int32 token for each row of float32 `logits` [N, V]. The lowest id wins a tie, and NaN counts as -inf."""
    return (sample_triton if dispatch.runs_triton(logits) else sample_torch)(logits, temperature, seeds, positions)
