"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.moe.pair_sorting import pairs_by_expert
from baton.kernels.moe.plain.operands import Experts
from baton.kernels.moe.swiglu import swiglu_torch


def plain_moe_torch(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    out, served = x.new_empty(*chosen.shape, x.shape[1]), pairs_by_expert(chosen, len(experts.down))
    if not served:
        return out
    order, counts = torch.cat([pairs for _, pairs in served]), [len(pairs) for _, pairs in served]

    def multiply(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part @ stack[expert].T for (expert, _), part in zip(served, rows.split(counts), strict=True)])

    ids, shares, biases = chosen.flatten()[order], weights.flatten()[order, None], experts.biases
    both = multiply(x[order // chosen.shape[1]], experts.gate_up).float()
    gate, up = (both + biases.gate_up[ids] if biases else both).chunk(2, 1)
    middle = swiglu_torch(gate, up, experts.activation)
    result = multiply((middle * shares).to(x.dtype), experts.down)
    out.flatten(0, 1)[order] = (result + shares * biases.down[ids]).to(x.dtype) if biases else result
    return out
