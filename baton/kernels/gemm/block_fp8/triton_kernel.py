"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_activations.operands import BLOCK
from baton.kernels.gemm.block_fp8.operands import BlockStack, Routes
from baton.kernels.sizes import cdiv


def pairs_per_tile(load: float, dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else next((pairs for pairs in (16, 32, 64) if load <= pairs), 128)


def multiply_triton(x: Rows, stack: BlockStack, routes: Routes | None, weights: Tensor | None) -> Tensor:
    _, width, depth = stack.values.shape
    count = len(x.values) if routes is None else routes.chosen.numel()
    pairs = pairs_per_tile(count, x.dtype) if routes is None else routes.tile_pairs
    order, tiles = (None, None) if routes is None else (routes.order, routes.tiles)
    visits = routes.chosen.shape[1] if routes is not None and weights is None else 1
    wide = x.dtype == torch.float32
    channels = min(stack.scale_rows, 32 if wide else 128 if pairs >= 64 else 64)
    stages = 1 if wide else 4 if pairs >= 64 else 6
    out = x.values.new_empty(count, width, dtype=x.dtype)
    programs = (cdiv(count, pairs) if tiles is None else len(tiles)) * cdiv(width, channels)
    _product_kernel[(programs,)](
        *(x.values, x.values.stride(0), x.scales, stack.values, stack.scales, out, count, order, tiles, weights),
        *(width, depth, stack.scale_rows, visits, pairs, channels),
        num_warps=8 if pairs == 128 else 4,
        num_stages=stages,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _product_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_scales: tl.tensor,
    stack: tl.tensor,
    stack_scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_weights: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    VISITS: tl.constexpr,
    PAIRS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    STEPS: tl.constexpr = (DEPTH + BLOCK.value - 1) // BLOCK.value
    SWAP: tl.constexpr = PAIRS < 64  # Hopper's tensor cores take 64 rows on the left
    tile, first_channel = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS * CHANNELS
    if tiles is None:
        expert, first, end = 0, tile * PAIRS, count
    else:
        tiles += 4 * tile
        expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if first >= end:
        return
    pairs = first + tl.arange(0, PAIRS)
    present = pairs < end
    if order is not None:
        pairs = tl.load(order + pairs, present, 0)
    sources = (pairs // VISITS).to(tl.int64)
    channels, columns = first_channel + tl.arange(0, CHANNELS), tl.arange(0, BLOCK)[None, :]
    inputs = x + sources[:, None] * x_stride + columns
    matrix = stack + expert * (WIDTH * DEPTH) + (tl.minimum(channels, WIDTH - 1)[:, None] * DEPTH + columns)
    scale_row = expert * ((WIDTH + SCALE_ROWS - 1) // SCALE_ROWS) + first_channel // SCALE_ROWS

    total = tl.zeros((CHANNELS, PAIRS), tl.float32) if SWAP else tl.zeros((PAIRS, CHANNELS), tl.float32)
    for step in range(STEPS):
        if DEPTH % BLOCK.value == 0:
            left, right = tl.load(inputs + step * BLOCK, present[:, None], 0.0), tl.load(matrix + step * BLOCK)
        else:
            inside = columns < DEPTH - step * BLOCK
            left = tl.load(inputs + step * BLOCK, present[:, None] & inside, 0.0)
            right = tl.load(matrix + step * BLOCK, inside, 0.0)
        factors = tl.full((PAIRS,), 1, tl.float32) * tl.load(stack_scales + scale_row * STEPS + step)
        if x_scales is None:
            right = right.to(left.dtype)
        else:
            factors *= tl.load(x_scales + sources * STEPS + step, present, 0)
        if SWAP:
            total += tl.dot(right, left.T, input_precision="ieee") * factors[None, :]
        else:
            total += tl.dot(left, right.T, input_precision="ieee") * factors[:, None]
    if SWAP:
        total = total.T
    if pair_weights is not None:
        total *= tl.load(pair_weights + pairs)[:, None]
    out += pairs.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(out, total, present[:, None] & (channels < WIDTH)[None, :])
