"""Choosing each token's experts by softmax, beside shared experts behind one sigmoid gate."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.moe.softmax_routing.operands import Routing
from baton.kernels.moe.softmax_routing.reference import choose_experts_torch
from baton.kernels.moe.softmax_routing.triton_kernel import choose_experts_triton

__all__ = ["Routing", "choose_experts"]


def choose_experts(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    """Int32 experts and float32 weights [T, top_k + shared]: best first, the lower id on a tie, then the shared ones.

    A row of the float32 `logits` holds each expert's, then any shared gate's, then any padding. A float32 `bias`
    [experts] is added to the first. `held` is as in `held_ids`.
    """
    return (choose_experts_triton if dispatch.runs_triton(logits) else choose_experts_torch)(
        logits, routing, bias, held
    )
