"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

SCALE_BLOCK = 32
NON_NEGATIVE = tl.constexpr(2**63 - 1)  # only ids that were never written make a hash overflow
MIN_MATCH = tl.constexpr(1e-6)


class NgramHash(NamedTuple):
    """Constants of all Engram layers. Columns run over n-gram lengths from 2, and within a length over heads."""

    multipliers: Tensor  # [layers, longest n-gram], int64
    primes: Tensor  # [layers, columns], int64
    offsets: Tensor  # [layers, columns], int64
    pad_id: int
