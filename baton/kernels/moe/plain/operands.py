"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor

from baton.kernels.moe.swiglu import ExpertBiases, Swiglu


class Experts(NamedTuple):
    gate_up: Tensor  # [E, 2 * inner, hidden], gate first
    down: Tensor  # [E, hidden, inner]
    activation: Swiglu = Swiglu()
    biases: ExpertBiases | None = None


class Routes(NamedTuple):
    """From `sort_pairs`. Without an `order`, each pair is a tile, and `tiles` has its expert."""

    order: Tensor | None
    tiles: Tensor
    weights: Tensor  # [T, visits]
