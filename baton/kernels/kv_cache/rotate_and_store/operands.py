"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor


class HeadNorms(NamedTuple):
    """RMS norms over each head, with weights [head_dim]."""

    query: Tensor
    key: Tensor
    eps: float
