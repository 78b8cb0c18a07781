"""The reference in plain torch, which also serves on a CPU."""

import torch.nn.functional as F
from torch import Tensor


def gated_silu_torch(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)
