"""Choosing each token's experts, and adding up what they return."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.moe.routing.operands import Gate
from baton.kernels.moe.routing.reference import combine_torch, route_torch
from baton.kernels.moe.routing.triton_kernel import combine_triton, route_triton

__all__ = ["Gate", "combine", "route"]


def route(
    x: Tensor, gate: Gate, in_image: Tensor | None = None, ids: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's experts (int32 [T, top_k], best first, the lower id on a tie) and their float32 weights.

    A gate with a table needs the tokens' `ids`, and keeps the table's order. `held` is as in `held_ids`.
    """
    return (route_triton if dispatch.runs_triton(x) else route_torch)(x, gate, in_image, ids, held)


def combine(routed: Tensor, shared: Tensor | None, chosen: Tensor | None = None, experts: int = 0) -> Tensor:
    """shared [T, D] plus the sum of routed [T, top_k, D] over experts, in float32 and in a fixed order.

    With contiguous `chosen` [T, top_k], only pairs whose id is below `experts` are read.
    """
    return (combine_triton if dispatch.runs_triton(routed) else combine_torch)(routed, shared, chosen, experts)
