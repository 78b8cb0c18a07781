"""The reference in plain torch, which also serves on a CPU."""

from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_fp8.operands import BlockStack, Routes
from baton.kernels.moe.pair_sorting import pairs_by_expert


def multiply_torch(x: Rows, stack: BlockStack, routes: Routes | None, weights: Tensor | None) -> Tensor:
    inputs = x.dequantised()
    if routes is None:
        return (inputs @ stack.dequantised(0).T).to(x.dtype)
    out = inputs.new_empty(routes.chosen.numel(), stack.values.shape[1])
    for expert, pairs in pairs_by_expert(routes.chosen, len(stack.values)):
        out[pairs] = inputs[pairs // routes.chosen.shape[1] if weights is None else pairs] @ stack.dequantised(expert).T
    return (out if weights is None else out * weights.view(-1, 1)).to(x.dtype)
