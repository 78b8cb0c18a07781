"""From a tile of logits to its tokens' scores in Triton: penalties, then Gumbel noise."""

import triton
import triton.language as tl

from baton.kernels.sampling import tables
from baton.kernels.splitmix import splitmix

ONE_COUNT = tl.constexpr(1 << tables.COUNT_SHIFT)
_COUNT_SHIFT = tl.constexpr(tables.COUNT_SHIFT)
_IS_STOP = tl.constexpr(tables.IS_STOP)


@triton.jit
def penalize(
    logits: tl.tensor,
    usage: tl.tensor,
    bias: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    bars_stops: tl.tensor,
) -> tl.tensor:
    if repetition != 1:
        # Triton's `/` is approximate, and would break ties that the reference keeps.
        repeated = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
        logits = tl.where(usage > _IS_STOP, repeated, logits)
    counts = usage >> _COUNT_SHIFT
    logits += bias - tl.where(counts > 0, presence + counts * frequency, 0.0)
    return tl.where(bars_stops & ((usage & _IS_STOP) != 0), float("-inf"), logits)


@triton.jit
def perturb(
    logits: tl.tensor, temperature: tl.tensor, seed: tl.tensor, position: tl.tensor, ids: tl.tensor
) -> tl.tensor:
    return logits / tl.maximum(temperature, 1.0) + gumbel(seed, position, ids) * tl.minimum(temperature, 1.0)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = splitmix(splitmix(splitmix(0, seed), position), ids)
    uniform = tl.minimum(((bits & (2**48 - 1)).to(tl.float32) + 0.5) * 2.0**-48, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 2.0**-4, series, -tl.log(1 - uniform)))
