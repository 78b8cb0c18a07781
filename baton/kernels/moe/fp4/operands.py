"""The types and constants that the reference and the kernels share."""

from dataclasses import dataclass

from baton.kernels.moe.fp4.weights import Fp4Stack


@dataclass(frozen=True)
class Fp4Experts:
    up: Fp4Stack  # rows in the order of `pair_rows`
    down: Fp4Stack
    swiglu_limit: float
