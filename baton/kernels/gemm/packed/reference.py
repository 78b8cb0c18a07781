"""The reference in plain torch."""

from torch import Tensor
from torch.nn.functional import linear

from baton.kernels.gemm.packed.operands import PackedExperts, PackedStack
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.pair_sorting import pairs_by_expert
from baton.kernels.moe.swiglu import swiglu_torch


def packed_linear_torch(x: Tensor, matrix: PackedStack) -> Tensor:
    return _multiply(x, matrix, 0).to(x.dtype)


def packed_moe_torch(x: Tensor, chosen: Tensor, weights: Tensor, experts: PackedExperts) -> Tensor:
    out = x.new_empty(chosen.numel(), x.shape[1])
    for expert, pairs in pairs_by_expert(chosen, len(experts.up.codes)):
        middle = _multiply(x[pairs // chosen.shape[1]], experts.up, expert).to(x.dtype)
        out[pairs] = (_multiply(middle, experts.down, expert) * weights.flatten()[pairs, None]).to(x.dtype)
    return out.unflatten(0, chosen.shape)


def _multiply(x: Tensor, stack: PackedStack, index: int) -> Tensor:
    total = linear(x.float(), stack.dequantised(index), None if stack.bias is None else stack.bias[index])
    if stack.activation is None:
        return total
    gate, up = total.unflatten(1, (-1, 2, RUN.value)).unbind(2)
    return swiglu_torch(gate, up, stack.activation).flatten(1)
