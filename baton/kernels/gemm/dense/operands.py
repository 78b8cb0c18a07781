"""The types that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor


class DenseMatrix(NamedTuple):
    values: Tensor  # contiguous [N, K]
    bias: Tensor | None = None  # [N]
    gated: bool = False  # the rows come from `pair_rows`, and the result is silu(gate) * up, half as wide
