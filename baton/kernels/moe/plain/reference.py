"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.gemm.gated_silu.reference import gated_silu_torch
from baton.kernels.moe.pair_sorting import pairs_by_expert
from baton.kernels.moe.plain.operands import Experts


def plain_moe_torch(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    out, served = x.new_empty(*chosen.shape, x.shape[1]), pairs_by_expert(chosen, len(experts.down))
    if not served:
        return out
    order, counts = torch.cat([pairs for _, pairs in served]), [len(pairs) for _, pairs in served]

    def multiply(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part @ stack[expert].T for (expert, _), part in zip(served, rows.split(counts), strict=True)])

    middle = gated_silu_torch(multiply(x[order // chosen.shape[1]], experts.gate_up))
    out.flatten(0, 1)[order] = multiply((middle * weights.flatten()[order, None]).to(x.dtype), experts.down)
    return out
