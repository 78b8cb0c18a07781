"""The top-k of a router's scores, for kernels in which one warp routes a token."""

import triton
import triton.language as tl

_LEAST = tl.constexpr(-(2**31))


@triton.jit
def best_experts(scores: tl.tensor, TOP_K: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """[RANKS]: the ids of the TOP_K highest float32 scores, best first and the lower id on a tie, and then zeros."""
    experts, ranks = tl.arange(0, scores.shape[0]), tl.arange(0, RANKS)
    # Integers in the same order as the floats. A warp finds their maximum in one instruction, not five shuffles.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, _LEAST - bits, bits)
    picks = tl.zeros((RANKS,), tl.int32)
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), experts, scores.shape[0]))
        picks = tl.where(ranks == rank, best, picks)
        keys = tl.where(experts == best, _LEAST, keys)
    return picks
