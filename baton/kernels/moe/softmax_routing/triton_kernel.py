"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.moe.best_experts import best_experts
from baton.kernels.moe.held_ids import bounds, held_ids
from baton.kernels.moe.softmax_routing.operands import Routing
from baton.kernels.sizes import next_power_of_2


def choose_experts_triton(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    visits, early = routing.top_k + routing.shared, dependent_launch.supported(logits.device)
    weights = logits.new_empty(len(logits), visits)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    _choose_kernel[(len(logits),)](
        logits, bias, chosen, weights, logits.stride(0), *routing, next_power_of_2(routing.experts),
        next_power_of_2(visits), bounds(held), early, num_warps=1, launch_pdl=early,
    )  # fmt: skip
    return chosen, weights


@triton.jit
def _choose_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    NORMALISE: tl.constexpr,
    LANES: tl.constexpr,
    RANKS: tl.constexpr,
    HELD: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, experts, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, RANKS)
    release_then_await(USE_PDL)
    scores = tl.load(logits + token * STRIDE + experts, experts < EXPERTS, 0)
    if bias is not None:
        scores += tl.load(bias + experts, experts < EXPERTS, 0)
    gate = tl.sigmoid(tl.load(logits + token * STRIDE + EXPERTS)) if SHARED else 0.0
    # Padding tokens may hold NaN, and must still name real, distinct experts.
    scores = tl.where(experts < EXPERTS, tl.where(tl.abs(scores) < 3e38, scores, 0), -float("inf"))
    picks, powers = best_experts(scores, TOP_K, RANKS), tl.exp(scores - tl.max(scores))
    picked = tl.where(ranks < TOP_K, tl.gather(powers, picks, 0), 0)
    total = tl.sum(picked) if NORMALISE else tl.sum(powers)
    places = token * (TOP_K + SHARED) + ranks
    picks = tl.where(ranks < TOP_K, picks, EXPERTS - TOP_K + ranks)
    tl.store(chosen + places, held_ids(picks, HELD), ranks < TOP_K + SHARED)
    tl.store(weights + places, tl.where(ranks < TOP_K, picked / total, gate), ranks < TOP_K + SHARED)
