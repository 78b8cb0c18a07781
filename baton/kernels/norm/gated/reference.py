"""The reference in plain torch, which also serves on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gated_norm_torch(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, sigmoid: bool = False) -> Tensor:
    values = x.float()
    if weight is not None:
        values = values * torch.rsqrt(values.square().mean(2, keepdim=True) + eps) * weight
    return (values.flatten(1) * (torch.sigmoid if sigmoid else F.silu)(gate.float())).to(x.dtype)
