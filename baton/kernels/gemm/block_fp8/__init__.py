"""Products with E4M3 matrices that have any float32 scale for each tile: one matrix, or routed SwiGLU experts.

Pairs are numbered, sorted and tiled as in `fp4_moe`.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.gemm.activations import Rows, swiglu
from baton.kernels.gemm.block_fp8.operands import BlockStack, Routes
from baton.kernels.gemm.block_fp8.reference import multiply_torch
from baton.kernels.gemm.block_fp8.triton_kernel import multiply_triton, pairs_per_tile
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.sizes import next_power_of_2

__all__ = ["BlockStack", "Routes", "block_linear", "block_moe"]


def block_linear(x: Rows, matrix: BlockStack) -> Tensor:
    """[T, K] -> [T, N], for a stack of one. Rows are quantised unless they are float32."""
    return _multiply(x, matrix, None, None)


def block_moe(
    x: Rows, chosen: Tensor, weights: Tensor, up: BlockStack, down: BlockStack, limit: float, among: int | None = None
) -> Tensor:
    """Every pair's weighted output, [T, top_k, D]. `up` has the gate's rows first."""
    tile = pairs_per_tile(next_power_of_2(len(chosen)) * chosen.shape[1] * 2 / (among or len(up.values)), x.dtype)
    routes = Routes(chosen, None, None, tile)
    if dispatch.runs_triton(chosen) and len(chosen) > 1:  # one token's pairs all have different experts
        routes = Routes(chosen, *sort_pairs(chosen, len(up.values), tile), tile)
    middle = swiglu(_multiply(x, up, routes, None), limit, rounded=x.scales is not None)
    return _multiply(middle, down, routes, weights).unflatten(0, chosen.shape)


def _multiply(x: Rows, stack: BlockStack, routes: Routes | None, weights: Tensor | None) -> Tensor:
    """With `routes`, the output has a row for each (token, expert) pair.

    `x` then has a row for each pair if `weights` is given, and otherwise for each token.
    """
    return (multiply_triton if dispatch.runs_triton(x.values) else multiply_torch)(x, stack, routes, weights)
