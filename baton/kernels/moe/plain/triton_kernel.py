"""The Triton kernels and their launches."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.moe.plain import hopper
from baton.kernels.moe.plain.operands import Experts, Routes
from baton.kernels.moe.swiglu import Swiglu, swiglu
from baton.kernels.sizes import cdiv, next_power_of_2


class Tiling(NamedTuple):
    pairs: int
    rows: int  # of a weight; the first product takes half from the gate
    depth: int
    warps: int
    stages: int


def default_tiling(load: float, x: Tensor) -> Tiling:
    if x.dtype == torch.float32:
        return Tiling(16, 64, 32, 4, 2)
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
    tiling: Tiling | hopper.Tiling | None = None,
) -> Tensor:
    (tokens, visits), pairs, (count, hidden, inner) = chosen.shape, chosen.numel(), experts.down.shape
    # Rounded up to a power of two of tokens, so that warming those up compiles every variant.
    load = next_power_of_2(tokens) * visits / (among or count)
    tiling = tiling or (hopper.default_tiling(load) if hopper.takes(experts) else default_tiling(load, x))
    # One token's pairs all have different experts, so sorting them would only cost a launch, unless it drops some.
    is_sorted = tokens == 1 and among is None
    order, tiles = (None, chosen.flatten()) if is_sorted else sort_pairs(chosen, count, tiling.pairs)
    routes, (up_bias, down_bias) = Routes(order, tiles, weights), experts.biases or (None, None)
    middle, out = x.new_empty(pairs, inner), x.new_empty(pairs, hidden)
    multiply: Callable[..., None] = hopper.multiply if isinstance(tiling, hopper.Tiling) else _multiply
    multiply(x.contiguous(), experts.gate_up, up_bias, middle, routes, experts.activation, tiling)
    multiply(middle, experts.down, down_bias, out, routes, None, tiling)
    return out.view(tokens, visits, hidden)


def _multiply(
    x: Tensor, stack: Tensor, bias: Tensor | None, out: Tensor, routes: Routes, gate: Swiglu | None, tiling: Tiling
) -> None:
    channels = tiling.rows // 2 if gate else tiling.rows
    _product_kernel[(len(routes.tiles) * cdiv(out.shape[1], channels),)](
        x, stack, bias, out, *routes, bool(gate), *(gate or Swiglu()), out.shape[1], x.shape[1],
        routes.weights.shape[1], tiling.pairs, channels, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **dependent_launch.options(x.device),
    )  # fmt: skip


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
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    VISITS: tl.constexpr,
    PAIRS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """If GATED, the gate and up product and SwiGLU, in expert order. Otherwise the down product, in pair order."""
    runs: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    tile = tl.program_id(0) // runs
    await_inputs(USE_PDL)
    if order is None:
        expert, first, end = tl.load(tiles + tile).to(tl.int64), tile, tile + 1
    else:
        tiles += 4 * tile
        expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if first >= end:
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
