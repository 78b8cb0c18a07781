"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from baton.kernels.deltanet.step import Heads

MAX_TAPS = 8  # with the replayed tokens, what reads a snapshot must fit a sequence's first tile
NORM_EPS = tl.constexpr(1e-6)


class Convolution(NamedTuple):
    heads: Heads
    taps: Tensor  # [taps, channels], oldest first
    decay_rate: Tensor  # float32 [value heads]; a head's log decay is -decay_rate * softplus(input + decay_bias)
    decay_bias: Tensor
