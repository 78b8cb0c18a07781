"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor


class Queries(NamedTuple):
    latent: Tensor  # contiguous [T, heads, width]
    turning: Tensor  # [T, heads, rotated], the channels that RoPE has yet to rotate; heads may be strided
    rotary: Tensor | None  # None if no channel is rotated
    positions: Tensor
    scale: float  # of the logits
