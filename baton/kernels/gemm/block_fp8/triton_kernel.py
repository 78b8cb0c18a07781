"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm import hopper
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_fp8.operands import BLOCK, BlockStack, Routes
from baton.kernels.sizes import cdiv


def pairs_per_tile(load: float, dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else next((pairs for pairs in (16, 32, 64) if load <= pairs), 128)


def _tiling(pairs: int, x: Rows, stack: BlockStack) -> tuple[int, int]:
    """A tile's channels, and the stages in flight."""
    if x.dtype == torch.float32:
        return 32, 1
    return (stack.scale_rows, 4) if pairs >= 64 else (64, 5)


def multiply_triton(x: Rows, stack: BlockStack, routes: Routes | None, weights: Tensor | None) -> Tensor:
    (experts, width, depth), device = stack.values.shape, x.values.device
    if routes is None:
        count, order, tiles, visits = len(x.values), None, None, 1
        pairs = pairs_per_tile(count, x.dtype)
    else:
        count, order, pairs = routes.chosen.numel(), routes.order, routes.tile_pairs
        tiles = routes.chosen.flatten() if routes.tiles is None else routes.tiles
        visits = routes.chosen.shape[1] if weights is None else 1
    (channels, stages), out = _tiling(pairs, x, stack), x.values.new_empty(count, width, dtype=x.dtype)
    if not count:
        return out
    if routes is None and x.scales is not None and hopper.takes(stack.values[0]) and hardware.runs_gluon(device):
        scales = x.scales, stack.scales
        hopper.multiply(x.values[:, None], stack.values[0], out, scales=scales, scale_rows=stack.scale_rows)
        return out
    _product_kernel[((cdiv(count, pairs) if tiles is None else len(tiles)) * cdiv(width, channels),)](
        x.values, x.values.stride(0), x.scales, stack.values, stack.scales, out, count, order, tiles, weights,
        experts, width, depth, stack.scale_rows, visits, pairs, channels, num_warps=8 if pairs == 128 else 4,
        num_stages=hardware.stages_that_fit(device, stages, (pairs + channels) * BLOCK.value),
        **dependent_launch.options(device),
    )  # fmt: skip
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
    EXPERTS: tl.constexpr,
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
    await_inputs(USE_PDL)
    if tiles is None:
        expert, first, end = 0, tile * PAIRS, count
    elif order is None:
        expert, first, end = tl.load(tiles + tile).to(tl.int64), tile, tile + 1
    else:
        tiles += 4 * tile
        expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if first >= end or expert >= EXPERTS:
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
    following = tl.load(stack_scales)
    for step in range(STEPS):
        # Triton pipelines only the operands, so a scale is loaded a step before its use.
        scale, following = following, tl.load(stack_scales + tl.minimum(step + 1, STEPS - 1))
        if DEPTH % BLOCK.value == 0:
            left, right = tl.load(inputs + step * BLOCK, present[:, None], 0.0), tl.load(matrix + step * BLOCK)
        else:
            inside = columns < DEPTH - step * BLOCK
            left = tl.load(inputs + step * BLOCK, present[:, None] & inside, 0.0)
            right = tl.load(matrix + step * BLOCK, inside, 0.0)
        if x_scales is None:
            right = right.to(left.dtype)
        if SWAP:
            total += tl.dot(right, left.T, input_precision="ieee") * scale
        else:
            total += tl.dot(left, right.T, input_precision="ieee") * scale
    if SWAP:
        total = total.T
    if x_scales is not None:
        total *= tl.load(x_scales + sources, present, 0)[:, None]
    if pair_weights is not None:
        total *= tl.load(pair_weights + pairs, present, 0)[:, None]
    out += pairs.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(out, total, present[:, None] & (channels < WIDTH)[None, :])
