"""The Triton kernel and its launch."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.sizes import cdiv

_BLOCK = 1024


def rank_sum_triton(terms: Tensor, last: Tensor | None = None) -> Tensor:
    out, early = terms.new_empty(terms.shape[1:]), dependent_launch.supported(terms.device)
    if count := out.numel():
        _sum_kernel[(cdiv(count, _BLOCK),)](terms, last, out, count, len(terms), _BLOCK, early, launch_pdl=early)
    return out


@triton.jit
def _sum_kernel(
    terms: tl.tensor,
    last: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    await_inputs(USE_PDL)
    total = tl.load(terms + places, inside).to(tl.float32)
    for _ in tl.static_range(1, RANKS):
        terms += count
        total += tl.load(terms + places, inside).to(tl.float32)
    if last is not None:
        total += tl.load(last + places, inside).to(tl.float32)
    tl.store(out + places, total, inside)
