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
    # Float32 [value heads]. A head's log decay is -decay_rate * softplus(input + decay_bias). KDA has neither.
    decay_rate: Tensor | None = None
    decay_bias: Tensor | None = None
