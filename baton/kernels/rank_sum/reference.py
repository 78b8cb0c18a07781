"""The reference in plain torch, which also serves on a CPU."""

import functools

import torch
from torch import Tensor


def rank_sum_torch(terms: Tensor, last: Tensor | None = None) -> Tensor:
    total = functools.reduce(torch.add, terms.float())
    return (total if last is None else total + last).to(terms.dtype)
