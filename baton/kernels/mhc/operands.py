"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

import torch
from torch import Tensor


class Streams(NamedTuple):
    """The state between two sublayers. All tensors are contiguous."""

    values: Tensor  # [T, STREAMS, width]
    gates: Tensor  # [T, GATES], float32
    pending: Tensor | None = None  # [T, width]: the last sublayer's output, if it has yet to be mixed in


class MhcWeights(NamedTuple):
    projection: Tensor  # [parts, GATES, STREAMS * width], from `split_projection`
    bias: Tensor  # [GATES], float32
    scales: Tensor  # [3], float32: for the read, write and mix gates
    norm_gain: Tensor  # [width]
    norm_eps: float
    gate_eps: float
    sinkhorn_rounds: int
    reads_own_gates: bool = False
    rounds_input: bool = False  # to E4M3, beside the plain one


def split_projection(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 matrix as a sum of parts in the streams' type. Two 16-bit parts keep 16 bits and suit tensor cores."""
    high = matrix.to(dtype)
    return high[None] if dtype == torch.float32 else torch.stack([high, (matrix - high).to(dtype)])
