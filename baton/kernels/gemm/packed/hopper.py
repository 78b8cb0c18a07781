"""The product in Gluon, for Hopper GPUs and rows of bfloat16.

The splits of K are added in one order, however they are shared out:
- in turn, by one program;
- apart, by a program each, of which the last to end adds them up;
- folded, by a warp each. The splits of a few rows are stacked as the left operand, and those of the tokens as the
  right one, so their products lie along the diagonal of the result.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.packed.hopper_ring import VECTOR, Shape, product_layout, row_layout, sum_products
from baton.kernels.gemm.packed.hopper_tiling import tiling
from baton.kernels.gemm.packed.operands import PackedStack, Routes
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.swiglu import swiglu
from baton.kernels.sizes import cdiv

_FOLDED_RESULT = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [1, 4], [0, 1]))  # a thread has a gate and its up


def takes(stack: PackedStack) -> bool:
    return stack.depth % VECTOR.value == 0


def multiply(x: Tensor, stack: PackedStack, routes: Routes) -> Tensor:
    count, steps, tile = len(x) * routes.visits, stack.codes.shape[1], tiling(len(x), stack, routes)
    out = x.new_empty(count, stack.outputs)
    token_tiles = cdiv(count, tile.tokens) if routes.tiles is None else len(routes.tiles)
    grid = token_tiles * cdiv(stack.rows, tile.rows), tile.apart
    partials = x.new_empty(*grid, tile.rows * tile.tokens, dtype=torch.float32) if tile.apart > 1 else None
    split_steps = cdiv(steps, tile.in_turn * tile.apart * tile.folded)
    shape = Shape(len(stack.codes), stack.rows, stack.depth, steps, split_steps, routes.visits, stack.encoding)
    _packed_kernel[grid](
        x.contiguous(), stack.codes, stack.scales, stack.factors, stack.bias, out, partials, stack.arrivals,
        routes.order, routes.tiles, routes.weights, count, shape, tile, stack.activation,
        num_warps=tile.warps, launch_pdl=True, enable_fp_fusion=False,
    )  # fmt: skip
    return out


@gluon.jit(do_not_specialize=["count"])
def _packed_kernel(
    x: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    factors: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    pair_weights: gl.tensor,
    count: gl.tensor,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
    ACTIVATION: gl.constexpr,
) -> None:
    RUNS: gl.constexpr = (SHAPE.rows + TILE.rows - 1) // TILE.rows
    RESULT: gl.constexpr = product_layout(TILE) if TILE.folded == 1 else _FOLDED_RESULT
    # The experts' first product lets the second start only once the tiles are written.
    KNOWS_MATRIX: gl.constexpr = tiles is None or pair_weights is not None
    await_inputs(not KNOWS_MATRIX)
    tile, row = gl.program_id(0) // RUNS, gl.program_id(0) % RUNS * TILE.rows
    expert, first, end = 0, tile * TILE.tokens, count
    if tiles is not None:
        if order is None:
            expert, first, end = gl.load(tiles + tile, cache_modifier=".cg"), tile, tile + 1
        else:
            tiles += 4 * tile
            expert, first, end = [gl.load(tiles + field, cache_modifier=".cg") for field in (0, 1, 2)]
        if first >= end or expert >= SHAPE.experts:
            await_inputs(KNOWS_MATRIX)
            return
        expert = expert.to(gl.int64)
    rows = expert * SHAPE.rows + gl.minimum(row + gl.arange(0, TILE.rows, gl.SliceLayout(1, RESULT)), SHAPE.rows - 1)
    row_factors = gl.load(factors + rows)[:, None]
    if bias is not None:
        row_bias = gl.load(bias + rows)[:, None]
    total = sum_products(x, codes, scales, expert, row, order, first, end, KNOWS_MATRIX, SHAPE, TILE)

    if TILE.folded > 1:
        blocks = gl.allocate_shared_memory(gl.float32, total.shape, gl.SwizzledSharedLayout(1, 1, 1, [0, 1]), total)
        total = gl.full([TILE.rows, TILE.tokens], 0, gl.float32, RESULT)
        FOLDED: gl.constexpr = TILE.folded
        for split in gl.static_range(FOLDED):
            total += blocks.slice(split * TILE.rows, TILE.rows).slice(split * TILE.tokens, TILE.tokens, 1).load(RESULT)
    if TILE.apart > 1:
        # In this order each thread stores and loads whole vectors.
        vectors = total.reshape(TILE.rows // 16, 2, 8, TILE.tokens // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
        flat = vectors.reshape(total.numel)
        partials += gl.program_id(0) * (TILE.apart * total.numel) + gl.arange(0, total.numel, flat.type.layout)
        gl.store(partials + gl.program_id(1) * total.numel, flat)
        gl.thread_barrier()
        if gl.atomic_add(arrivals + gl.program_id(0), 1) < TILE.apart - 1:
            return
        gl.store(arrivals + gl.program_id(0), 0)
        flat = gl.zeros_like(flat)
        APART: gl.constexpr = TILE.apart
        for split in gl.static_range(APART):
            flat += gl.load(partials + split * total.numel, cache_modifier=".cg")
        total = flat.reshape(vectors.shape).permute(1, 4, 2, 0, 3, 5).reshape(total.shape)
        total = gl.convert_layout(total, RESULT, assert_trivial=True)

    total = total * row_factors if bias is None else gl.fma(total, row_factors, row_bias)
    if pair_weights is not None:
        total *= gl.load(pair_weights + _pairs(order, first, end, TILE.tokens, gl.SliceLayout(0, RESULT)))[None, :]
    if ACTIVATION is None:
        _store(out, total, order, first, end, row, SHAPE.rows)
    else:
        gate, up = total.reshape(TILE.rows // (2 * RUN), 2, RUN, TILE.tokens).permute(0, 2, 3, 1).split()
        middle = swiglu(gate, up, ACTIVATION.limit, ACTIVATION.slope, ACTIVATION.up_offset)
        _store(out, middle.reshape(TILE.rows // 2, TILE.tokens), order, first, end, row // 2, SHAPE.rows // 2)


@gluon.jit
def _pairs(order: gl.tensor, first: gl.tensor, end: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Of a tile, whose last is repeated."""
    places = gl.minimum(first + gl.arange(0, COUNT, LAYOUT), end - 1)
    return places if order is None else gl.load(order + places)


@gluon.jit
def _store(
    out: gl.tensor,
    total: gl.tensor,
    order: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    channel: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:
    """`total` is [channels, tokens]."""
    CHANNELS: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[1]
    values = total.to(out.dtype.element_ty).permute(1, 0)
    if TOKENS > 16:  # for fewer, whole vectors are not worth the trip through shared memory
        values = gl.convert_layout(values, row_layout(TOKENS, CHANNELS, VECTOR, gl.num_warps()))
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    channels = gl.multiple_of(channel, CHANNELS) + gl.arange(0, CHANNELS, gl.SliceLayout(0, values.type.layout))
    out += _pairs(order, first, end, TOKENS, BY_TOKEN).to(gl.int64)[:, None] * WIDTH + channels[None, :]
    gl.store(out, values, (first + gl.arange(0, TOKENS, BY_TOKEN) < end)[:, None] & (channels < WIDTH)[None, :])
