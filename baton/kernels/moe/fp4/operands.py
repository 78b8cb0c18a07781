"""The types and constants that the reference and the kernels share."""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from baton.kernels.moe.fp4.weights import Fp4Stack

RUN = tl.constexpr(8)  # a thread holds rows r and r + 8 of a product


@dataclass(frozen=True)
class Fp4Experts:
    up: Fp4Stack  # rows in the order of `pair_rows`
    down: Fp4Stack
    swiglu_limit: float


def pair_rows(gate: Tensor, up: Tensor) -> Tensor:
    """Alternate runs of gate rows and up rows, so that one thread computes both halves of a SwiGLU."""
    return torch.stack([half.unflatten(0, (-1, RUN.value)) for half in (gate, up)], 1).flatten(0, 2)
