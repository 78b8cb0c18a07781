"""Products of unrounded rows with weights of 4 or 8 bits: one matrix, or routed SwiGLU experts.

Each weight is widened in registers to the value that dequantising would give it in the rows' dtype. Pairs are numbered,
sorted and tiled as in `fp4_moe`.
"""

from torch import Tensor

from baton.kernels import dispatch, hardware
from baton.kernels.gemm.packed import hopper, hopper_tiling, triton_kernel
from baton.kernels.gemm.packed.operands import PackedExperts, PackedStack, Routes
from baton.kernels.gemm.packed.reference import packed_linear_torch, packed_moe_torch
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.sizes import next_power_of_2

__all__ = ["PackedExperts", "PackedStack", "packed_linear", "packed_moe"]


def packed_linear(x: Tensor, matrix: PackedStack) -> Tensor:
    """[T, K] -> [T, N], or to N / 2 if it is gated, for a stack of one."""
    if not len(x):
        return x.new_empty(0, matrix.outputs)
    if not dispatch.runs_triton(x):
        return packed_linear_torch(x, matrix)
    return (hopper if _runs_gluon(x, matrix) else triton_kernel).multiply(x, matrix, Routes())


def packed_moe(x: Tensor, chosen: Tensor, weights: Tensor, experts: PackedExperts, among: int | None = None) -> Tensor:
    """Every pair's weighted output [T, top_k, hidden], given int32 ids and float32 weights [T, top_k]."""
    if not len(x):
        return x.new_empty(*chosen.shape, experts.down.outputs)
    if not dispatch.runs_triton(x):
        return packed_moe_torch(x, chosen, weights, experts)
    count, top_k, is_gluon = len(experts.up.codes), chosen.shape[1], _runs_gluon(x, *experts)
    load = 2 * next_power_of_2(len(x)) * top_k / (among or count)
    tile = hopper_tiling.tile_tokens(load) if is_gluon else triton_kernel.tile_tokens(load, x.dtype)
    # One token's pairs all have different experts, so sorting them would only cost a launch.
    order, tiles = (None, chosen.flatten()) if len(x) == 1 else sort_pairs(chosen, count, tile)
    multiply, weights = hopper.multiply if is_gluon else triton_kernel.multiply, weights.contiguous()
    middle = multiply(x, experts.up, Routes(order, tiles, tile, top_k))
    return multiply(middle, experts.down, Routes(order, tiles, tile, 1, weights)).unflatten(0, chosen.shape)


def _runs_gluon(x: Tensor, *stacks: PackedStack) -> bool:
    return hardware.runs_gluon_on(x) and all(map(hopper.takes, stacks))
