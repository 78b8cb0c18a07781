"""The types that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor


class ChannelGates(NamedTuple):
    """The gates of Kimi Delta Attention (KDA), in which each key channel has its own decay. Inputs go by row.

    With z = input + bias, a log decay is floor * sigmoid(rate * z), or without a floor -rate * softplus(z).
    """

    strength_inputs: Tensor  # [rows, heads], before their sigmoid; rows may be strided
    decay_inputs: Tensor  # contiguous [rows, heads * key_dim]
    rate: Tensor  # float32 [heads]
    bias: Tensor  # float32 [heads * key_dim]
    floor: float | None
