"""The angle by which each pair of rotated channels turns from one position to the next."""

import torch
from torch import Tensor


def rotary_frequencies(theta: float, width: int) -> Tensor:
    """Float32 [width / 2]. The power is taken in float64, since in float32 its last bit depends on the host's CPU."""
    exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
    return 1 / (theta ** exponents.double()).float()
