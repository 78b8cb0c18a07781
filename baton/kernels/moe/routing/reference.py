"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.moe.held_ids import held_ids_torch
from baton.kernels.moe.routing.operands import Gate


def route_torch(
    x: Tensor, gate: Gate, in_image: Tensor | None = None, ids: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    logits = x.float() @ gate.weight.float().T
    scores = logits.sigmoid() if gate.sigmoid else functional.softplus(logits).sqrt()
    bias = gate.bias
    if in_image is not None and gate.image_bias is not None:
        bias = torch.where(in_image[:, None], gate.image_bias, bias)
    keys = scores + bias
    if gate.groups > 1:
        grouped = keys.unflatten(1, (gate.groups, -1))
        ranks = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(1)
        keys = grouped.masked_fill(ranks[:, :, None] >= gate.kept_groups, -torch.inf).flatten(1)
    chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : gate.top_k]
    if gate.table is not None:
        named = gate.table[ids].long()
        chosen = named if in_image is None else torch.where(in_image[:, None], chosen, named)
    weights = scores.gather(1, chosen)
    if gate.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return held_ids_torch(chosen.int(), held), weights * gate.scaling


def combine_torch(routed: Tensor, shared: Tensor | None, chosen: Tensor | None = None, experts: int = 0) -> Tensor:
    total = (routed if chosen is None else routed.where(chosen[:, :, None] < experts, 0)).float().sum(1)
    return (total if shared is None else shared.float() + total).to(routed.dtype)
