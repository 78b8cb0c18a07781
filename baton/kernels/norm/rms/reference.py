"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor


def rms_norm_torch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    values = x.float()
    return (values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm_torch(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = (x if x.ndim == 2 else x.float().sum(1).to(x.dtype)) + residual
    return rms_norm_torch(total, weight, eps), total
