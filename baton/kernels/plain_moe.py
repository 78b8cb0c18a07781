"""Routed SwiGLU experts with unquantised weights. Pairs are numbered, sorted and tiled as in `fp4_moe`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch, hardware, overlap
from baton.kernels.fp4_moe import sort_pairs_kernel
from baton.kernels.gated_silu import gated_silu_torch
from baton.kernels.overlap import await_inputs


class Experts(NamedTuple):
    gate_up: Tensor  # [E, 2 * inner, hidden], gate first
    down: Tensor  # [E, hidden, inner]


class Tiling(NamedTuple):
    pairs: int
    rows: int  # of a weight; the first product takes half from the gate
    depth: int
    warps: int
    stages: int


def plain_moe(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """The weighted sum [T, hidden] of each token's experts, given contiguous int32 ids and float32 weights [T, k]."""
    return (plain_moe_triton if dispatch.runs_triton(x) else plain_moe_torch)(x, chosen, weights, experts)


def plain_moe_torch(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    ids, order = chosen.flatten().sort(stable=True)
    used, counts = (values.tolist() for values in ids.unique_consecutive(return_counts=True))

    def multiply(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part @ stack[expert].T for expert, part in zip(used, rows.split(counts), strict=True)])

    middle = gated_silu_torch(multiply(x[order // chosen.shape[1]], experts.gate_up))
    out = x.new_empty(len(order), x.shape[1])
    out[order] = multiply((middle * weights.flatten()[order, None]).to(x.dtype), experts.down)
    return out.unflatten(0, chosen.shape).sum(1)


def default_tiling(x: Tensor, visits: int, experts: Experts) -> Tiling:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    if x.dtype == torch.float32:
        return Tiling(16, 64, 32, 4, 2)
    load = triton.next_power_of_2(len(x)) * visits / len(experts.down)
    if load <= 12:
        return Tiling(16, 64, 128, 4, 5)
    return Tiling(128, 256, 64, 8, 4) if load > 96 and hardware.is_hopper(x.device) else Tiling(64, 128, 64, 4, 4)


def plain_moe_triton(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, *, tiling: Tiling | None = None
) -> Tensor:
    (tokens, visits), pairs, (count, hidden, inner) = chosen.shape, chosen.numel(), experts.down.shape
    tiling, early = tiling or default_tiling(x, visits, experts), overlap.supported(x.device)
    order, tiles = chosen.new_empty(pairs), chosen.new_empty(pairs // tiling.pairs + min(count, pairs), 4)
    scan, warps = (512, 4) if tokens <= 64 else (4096, 16)
    sort_pairs_kernel[(count,)](
        chosen, order, tiles, pairs, tiling.pairs, scan, early, num_warps=warps, launch_pdl=early
    )

    def multiply(rows: Tensor, stack: Tensor, result: Tensor, pair_weights: Tensor | None, channels: int) -> None:
        _product_kernel[(len(tiles) * triton.cdiv(result.shape[1], channels),)](
            rows, stack, result, order, tiles, pair_weights, result.shape[1], rows.shape[1], visits, tiling.pairs,
            channels, tiling.depth, early, num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=early,
        )  # fmt: skip

    middle, out = x.new_empty(pairs, inner), x.new_empty(pairs, hidden)
    multiply(x.contiguous(), experts.gate_up, middle, weights, tiling.rows // 2)
    multiply(middle, experts.down, out, None, tiling.rows)
    return out.view(tokens, visits, hidden).sum(1)


@triton.jit
def _product_kernel(
    x: tl.tensor,
    stack: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_weights: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    VISITS: tl.constexpr,
    PAIRS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `pair_weights`, from tokens to sorted SwiGLU outputs. Without, from those to outputs by pair."""
    gated: tl.constexpr = pair_weights is not None
    runs: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    tiles += 4 * (tl.program_id(0) // runs)
    await_inputs(OVERLAP)
    expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    if first >= end:
        return
    places = first + tl.arange(0, PAIRS)
    present = places < end
    pairs = tl.load(order + places, present, 0)
    sources, targets = places, pairs
    if gated:
        sources, targets = pairs // VISITS, places
    channels, columns = tl.program_id(0) % runs * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STEP)
    x += sources.to(tl.int64)[:, None] * DEPTH + columns[None, :]
    stack += expert * ((2 if gated else 1) * WIDTH * DEPTH) + ((channels % WIDTH)[None, :] * DEPTH + columns[:, None])

    total, up = tl.zeros([PAIRS, CHANNELS], tl.float32), tl.zeros([PAIRS, CHANNELS], tl.float32)
    for start in range(0, DEPTH, STEP):
        inside = columns < (STEP if DEPTH % STEP == 0 else DEPTH - start)
        left = tl.load(x + start, present[:, None] & inside[None, :], 0)
        total = tl.dot(left, tl.load(stack + start, inside[:, None], 0), total, "ieee")
        if gated:
            up = tl.dot(left, tl.load(stack + WIDTH * DEPTH + start, inside[:, None], 0), up, "ieee")
    if gated:
        total = total * tl.sigmoid(total) * up * tl.load(pair_weights + pairs)[:, None]
    out += targets.to(tl.int64)[:, None] * WIDTH + channels[None, :]
    tl.store(out, total, present[:, None] & (channels < WIDTH)[None, :])
