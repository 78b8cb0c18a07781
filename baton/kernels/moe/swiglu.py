"""The activation between an expert's two products, for references and for kernels' epilogues."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sigmoid import sigmoid


class Swiglu(NamedTuple):
    """(clamp(up, ±limit) + up_offset) * g * sigmoid(slope * g), where g = min(gate, limit)."""

    limit: float = math.inf
    slope: float = 1.0
    up_offset: float = 0.0


class ExpertBiases(NamedTuple):
    """In float32. A pair's weight multiplies the down bias too."""

    gate_up: Tensor  # [E, 2 * inner], gate first
    down: Tensor  # [E, hidden]


def swiglu_torch(gate: Tensor, up: Tensor, activation: Swiglu) -> Tensor:
    limit, slope, up_offset = activation
    gate = gate.clamp(max=limit)
    return gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + up_offset)


@triton.jit
def swiglu(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, SLOPE: tl.constexpr, UP_OFFSET: tl.constexpr
) -> tl.tensor:
    if LIMIT < 3e38:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    return gate * sigmoid(SLOPE * gate) * (up + UP_OFFSET)
