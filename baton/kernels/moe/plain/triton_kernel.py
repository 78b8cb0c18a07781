"""The Triton kernels and their launches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.moe.plain.operands import Experts
from baton.kernels.moe.swiglu import swiglu
from baton.kernels.sizes import cdiv, next_power_of_2


class Tiling(NamedTuple):
    pairs: int
    rows: int  # of a weight; the first product takes half from the gate
    depth: int
    warps: int
    stages: int


def default_tiling(x: Tensor, visits: int, among: int) -> Tiling:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    if x.dtype == torch.float32:
        return Tiling(16, 64, 32, 4, 2)
    load = next_power_of_2(len(x)) * visits / among
    if load <= 12:
        return Tiling(16, 64, 128, 4, 5)
    return Tiling(128, 256, 64, 8, 4) if load > 96 and hardware.is_hopper(x.device) else Tiling(64, 128, 64, 4, 4)


def plain_moe_triton(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    experts: Experts,
    among: int | None = None,
    *,
    tiling: Tiling | None = None,
) -> Tensor:
    (tokens, visits), pairs, (count, hidden, inner) = chosen.shape, chosen.numel(), experts.down.shape
    tiling, early = tiling or default_tiling(x, visits, among or count), dependent_launch.supported(x.device)
    # One token's pairs all have different experts, so sorting them would only cost a launch.
    order, tiles = (None, chosen.flatten()) if tokens == 1 else sort_pairs(chosen, count, tiling.pairs)

    def multiply(rows: Tensor, stack: Tensor, bias: Tensor | None, result: Tensor, gated: bool) -> None:
        channels = tiling.rows // 2 if gated else tiling.rows
        _product_kernel[(len(tiles) * cdiv(result.shape[1], channels),)](
            rows, stack, bias, result, order, tiles, weights, gated, *experts.activation, count,
            result.shape[1], rows.shape[1], visits, tiling.pairs, channels, tiling.depth, early,
            num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=early,
        )  # fmt: skip

    middle, out = x.new_empty(pairs, inner), x.new_empty(pairs, hidden)
    up_bias, down_bias = experts.biases or (None, None)
    multiply(x.contiguous(), experts.gate_up, up_bias, middle, gated=True)
    multiply(middle, experts.down, down_bias, out, gated=False)
    return out.view(tokens, visits, hidden)


@triton.jit
def _product_kernel(
    x: tl.tensor,
    stack: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_weights: tl.tensor,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    VISITS: tl.constexpr,
    PAIRS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """If GATED, the gate and up product and SwiGLU, in expert order. Otherwise the down product, in pair order.

    Without an `order`, each pair is a tile, and `tiles` has its expert.
    """
    runs: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    tile = tl.program_id(0) // runs
    await_inputs(USE_PDL)
    if order is None:
        expert, first, end = tl.load(tiles + tile).to(tl.int64), tile, tile + 1
    else:
        tiles += 4 * tile
        expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if first >= end or expert >= EXPERTS:
        return
    places = first + tl.arange(0, PAIRS)
    present = places < end
    pairs = tl.where(present, places, 0) if order is None else tl.load(order + places, present, 0)
    sources, targets = places, pairs
    if GATED:
        sources, targets = pairs // VISITS, places
    channels, columns = tl.program_id(0) % runs * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STEP)
    x += sources.to(tl.int64)[:, None] * DEPTH + columns[None, :]
    stack += expert * ((2 if GATED else 1) * WIDTH * DEPTH) + ((channels % WIDTH)[None, :] * DEPTH + columns[:, None])

    total, up = tl.zeros([PAIRS, CHANNELS], tl.float32), tl.zeros([PAIRS, CHANNELS], tl.float32)
    for start in range(0, DEPTH, STEP):
        inside = columns < (STEP if DEPTH % STEP == 0 else DEPTH - start)
        left = tl.load(x + start, present[:, None] & inside[None, :], 0)
        total = tl.dot(left, tl.load(stack + start, inside[:, None], 0), total, "ieee")
        if GATED:
            up = tl.dot(left, tl.load(stack + WIDTH * DEPTH + start, inside[:, None], 0), up, "ieee")
    shares = tl.load(pair_weights + pairs)[:, None]
    if bias is not None:
        bias += expert * ((2 if GATED else 1) * WIDTH) + (channels % WIDTH)[None, :]
        if GATED:
            total, up = total + tl.load(bias), up + tl.load(bias + WIDTH)
        else:
            total += shares * tl.load(bias)
    if GATED:
        total = swiglu(total, up, LIMIT, SLOPE, UP_OFFSET) * shares
    out += targets.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(out, total, present[:, None] & (channels < WIDTH)[None, :])
