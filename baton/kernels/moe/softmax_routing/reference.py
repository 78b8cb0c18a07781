"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.moe.held_ids import held_ids_torch
from baton.kernels.moe.softmax_routing.operands import Routing


def choose_experts_torch(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, held: range | None = None
) -> tuple[Tensor, Tensor]:
    experts, top_k, shared, normalise = routing
    scores = logits[:, :experts] if bias is None else logits[:, :experts] + bias
    chosen = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, chosen).softmax(1) if normalise else scores.softmax(1).gather(1, chosen)
    always = torch.arange(experts, experts + shared, device=logits.device).expand(len(logits), -1)
    gate = logits[:, [experts] * shared].sigmoid()
    return held_ids_torch(torch.cat([chosen, always], 1).int(), held), torch.cat([weights, gate], 1)
