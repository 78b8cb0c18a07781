"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.kv_cache.slot_lists import Pages


def pool_groups_torch(
    inputs: Tensor, gate_bias: Tensor, halves: int, pages: Pages, slots: Tensor, pending: Tensor
) -> Tensor:
    ratio, width = len(gate_bias), gate_bias.shape[1] // halves
    pending[slots] = inputs
    pooled = inputs.new_empty(len(inputs), width)
    ends = ((pages.positions + 1) % ratio == 0).nonzero()[:, 0]
    if len(ends):
        terms = torch.arange(halves * ratio, device=inputs.device)
        places = pages.of_tokens(ends).slots(pages.positions[ends, None] + 1 - len(terms) + terms)
        values, gates = pending.view(-1, 2, halves, width)[places.clamp(min=0), :, terms // ratio].unbind(2)
        gates = gates + gate_bias.view(ratio, halves, width)[terms % ratio, terms // ratio]
        absent = places[:, :, None] < 0
        pooled[ends] = (gates.masked_fill(absent, -torch.inf).softmax(1) * values.masked_fill(absent, 0)).sum(1)
    return pooled
