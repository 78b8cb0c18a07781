"""The reference in plain torch, which also serves on a CPU."""

from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.reference import quantise_torch, swiglu_torch
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.fp4.operands import Fp4Experts


def fp4_moe_torch(x: Rows, chosen: Tensor, weights: Tensor, experts: Fp4Experts) -> Tensor:
    inputs = x.dequantised()
    out = inputs.new_empty(*chosen.shape, experts.down.rows)
    for expert in chosen[chosen < len(experts.up.codes)].unique().tolist():
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        paired = inputs[tokens] @ experts.up.dequantised(expert).T
        both = paired.unflatten(1, (-1, 2, RUN.value)).transpose(1, 2).flatten(1)
        middle = swiglu_torch(both, experts.swiglu_limit, rounded=False).values
        middle = (middle * weights[tokens, ranks, None]).to(x.dtype)
        middle = quantise_torch(middle).dequantised() if experts.down.folded else middle.float()
        out[tokens, ranks] = middle @ experts.down.dequantised(expert).T
    return out.to(x.dtype)
