"""The types and constants that the reference and the kernels share."""

from typing import NamedTuple

from torch import Tensor


class Experts(NamedTuple):
    gate_up: Tensor  # [E, 2 * inner, hidden], gate first
    down: Tensor  # [E, hidden, inner]
