"""The Triton kernels and their launches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs, prefetch
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_activations.operands import BLOCK
from baton.kernels.gemm.block_fp8.operands import BlockStack, Routes
from baton.kernels.sizes import cdiv

_PREFETCHED_BYTES = 16 << 20


class Tiling(NamedTuple):
    pairs: int
    channels: int
    stages: int
    prefetched_bytes: int = 0  # by all programs together


def pairs_per_tile(load: float, dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else next((pairs for pairs in (16, 32, 64) if load <= pairs), 128)


def default_tiling(pairs: int, x: Rows, stack: BlockStack, is_routed: bool) -> Tiling:
    if x.dtype == torch.float32:
        return Tiling(pairs, 32, 1)
    if pairs >= 64:
        return Tiling(pairs, min(stack.scale_rows, 128), 4)
    # A program that has a multiprocessor to itself needs many reads in flight.
    is_alone = not is_routed and cdiv(stack.values.shape[1], 64) <= hardware.multiprocessors(x.values.device)
    return Tiling(pairs, 64, 10 if is_alone else 6, 0 if is_routed else _PREFETCHED_BYTES)


def multiply_triton(
    x: Rows, stack: BlockStack, routes: Routes | None, weights: Tensor | None, *, tiling: Tiling | None = None
) -> Tensor:
    (_, width, depth), device = stack.values.shape, x.values.device
    count = len(x.values) if routes is None else routes.chosen.numel()
    pairs = pairs_per_tile(count, x.dtype) if routes is None else routes.tile_pairs
    order, tiles = (None, None) if routes is None else (routes.order, routes.tiles)
    visits = routes.chosen.shape[1] if routes is not None and weights is None else 1
    pairs, channels, stages, prefetched = tiling or default_tiling(pairs, x, stack, routes is not None)
    out, early = x.values.new_empty(count, width, dtype=x.dtype), dependent_launch.supported(device)
    programs = (cdiv(count, pairs) if tiles is None else len(tiles)) * cdiv(width, channels)
    ahead = min(depth, prefetched // width // BLOCK.value * BLOCK.value)
    _product_kernel[(programs,)](
        *(x.values, x.values.stride(0), x.scales, stack.values, stack.scales, out, count, order, tiles, weights),
        *(ahead, width, depth, stack.scale_rows, visits, pairs, channels, early),
        num_warps=8 if pairs == 128 else 4,
        num_stages=hardware.stages_that_fit(device, stages, (pairs + channels) * BLOCK.value),
        launch_pdl=early,
    )
    return out


@triton.jit(do_not_specialize=["count", "ahead"])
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
    ahead: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    VISITS: tl.constexpr,
    PAIRS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    STEPS: tl.constexpr = (DEPTH + BLOCK.value - 1) // BLOCK.value
    SWAP: tl.constexpr = PAIRS < 64  # Hopper's tensor cores take 64 rows on the left. Fewer would sum differently
    tile, first_channel = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS * CHANNELS
    if USE_PDL and tiles is None:  # the first `ahead` weights of each row
        prefetch(stack + first_channel * DEPTH, tl.minimum(CHANNELS, WIDTH - first_channel) * (ahead > 0), DEPTH, ahead)
    await_inputs(USE_PDL)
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
    stack_scales += scale_row * STEPS
    tile_scale, row_scales = tl.load(stack_scales), tl.full((PAIRS,), 1, tl.float32)
    if x_scales is not None:
        row_scales = tl.load(x_scales + sources * STEPS, present, 0)
    for step in range(STEPS):
        # Triton pipelines only the operands, so scales are loaded a step before their use.
        factors, following = row_scales * tile_scale, tl.minimum(step + 1, STEPS - 1)
        tile_scale = tl.load(stack_scales + following)
        if DEPTH % BLOCK.value == 0:
            left, right = tl.load(inputs + step * BLOCK, present[:, None], 0.0), tl.load(matrix + step * BLOCK)
        else:
            inside = columns < DEPTH - step * BLOCK
            left = tl.load(inputs + step * BLOCK, present[:, None] & inside, 0.0)
            right = tl.load(matrix + step * BLOCK, inside, 0.0)
        if x_scales is None:
            right = right.to(left.dtype)
        else:
            row_scales = tl.load(x_scales + sources * STEPS + following, present, 0)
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
