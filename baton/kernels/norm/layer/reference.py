"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor


def layer_norm_torch(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.layer_norm(x, gain.shape, gain, bias, eps)
