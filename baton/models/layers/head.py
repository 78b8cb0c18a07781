"""The output projection."""

import torch
from torch import Tensor

from baton.kernels.gemm import onednn

_CPU_SLICE_ROWS = 4096


def project_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """Float32 logits [O, vocabulary] from hidden [O, width] and weight [vocabulary, width] of the same type.

    Logits rounded to bfloat16 would often tie, and a float32 copy of the weight would be gigabytes.
    """
    if len(weight) > _CPU_SLICE_ROWS and len(hidden) and onednn.takes(weight):
        return onednn.linear(hidden, weight)
    if weight.dtype == torch.float32:
        return torch.mm(hidden, weight.T)
    if weight.is_cuda:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    hidden = hidden.float()
    return torch.cat([torch.mm(hidden, rows.float().T) for rows in weight.split(_CPU_SLICE_ROWS)], dim=1)
