"""The Triton kernels and their launches.

Weights are the left operand, because only that one may come from registers. A matrix with few rows has its K split, at
places that depend on its shape alone. Few tokens give each split a program; many take the splits in turn. Both add the
splits' sums in the same order, so a row's bits do not depend on the rows around it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs, prefetch
from baton.kernels.gemm.packed.layout import WORDS
from baton.kernels.gemm.packed.operands import LEAST_CHANNELS, PackedExperts, PackedStack
from baton.kernels.gemm.packed.widening import thread_words, widen
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.moe.swiglu import swiglu
from baton.kernels.sizes import cdiv, next_power_of_2

_WANTED_PROGRAMS = 384  # three on each multiprocessor, so that one widens weights while another's products run
_LEAST_SPLIT_STEPS = 8
_PREFETCHED_BYTES = 16 << 20


class Tiling(NamedTuple):
    tokens: int
    channels: int
    warps: int
    stages: int
    prefetched_bytes: int = 0  # of a matrix


class _Routes(NamedTuple):
    """Which rows meet which matrix. With `tiles` and no `order`, each pair is a tile, and `tiles` has its expert."""

    order: Tensor | None = None
    tiles: Tensor | None = None
    visits: int = 1  # pairs for each row of the input
    weights: Tensor | None = None  # of the pairs


def default_splits(matrix: PackedStack) -> int:
    wanted = cdiv(_WANTED_PROGRAMS, cdiv(matrix.rows, LEAST_CHANNELS))
    return max(1, min(wanted, matrix.codes.shape[1] // _LEAST_SPLIT_STEPS))


def default_tiling(load: float, x: Tensor, splits: int) -> Tiling:
    """`load`, the rows that a matrix may meet, comes from a power of two, so warming those up compiles all variants."""
    if x.dtype == torch.float32:
        return Tiling(16, 64, 4, 1)
    if load <= 64:
        return Tiling(max(16, next_power_of_2(int(load))), 64, 4, 4, _PREFETCHED_BYTES)
    if load <= 256 or not hardware.is_hopper(x.device):
        return Tiling(64, 128, 8, 3)
    return Tiling(128 if splits > 1 else 256, 128, 8, 3)


def packed_linear_triton(
    x: Tensor, matrix: PackedStack, *, tiling: Tiling | None = None, splits: int | None = None
) -> Tensor:
    splits = splits or default_splits(matrix)
    tiling = tiling or default_tiling(next_power_of_2(len(x)), x, splits)
    return _multiply(x, matrix, _Routes(), tiling, splits)


def packed_moe_triton(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    experts: PackedExperts,
    among: int | None = None,
    *,
    tiling: Tiling | None = None,
) -> Tensor:
    count, top_k = len(experts.up.codes), chosen.shape[1]
    if tiling is None:
        tiling = default_tiling(2 * next_power_of_2(len(x)) * top_k / (among or count), x, 1)
        if len(x) > 1:  # the prefetches of many experts together would overflow the L2 cache
            tiling = tiling._replace(prefetched_bytes=0)
    # One token's pairs all have different experts, so sorting them would only cost a launch.
    order, tiles = (None, chosen.flatten()) if len(x) <= 1 else sort_pairs(chosen, count, tiling.tokens)
    middle = _multiply(x, experts.up, _Routes(order, tiles, top_k), tiling)
    out = _multiply(middle, experts.down, _Routes(order, tiles, 1, weights.contiguous()), tiling)
    return out.unflatten(0, chosen.shape)


def _multiply(x: Tensor, stack: PackedStack, routes: _Routes, tiling: Tiling, splits: int = 1) -> Tensor:
    count, steps, encoding = len(x) * routes.visits, stack.codes.shape[1], stack.encoding
    out = x.new_empty(count, stack.rows // 2 if stack.activation else stack.rows)
    if not count:
        return out
    token_tiles = cdiv(count, tiling.tokens) if routes.tiles is None else len(routes.tiles)
    split_steps, runs = cdiv(steps, splits), cdiv(stack.rows, tiling.channels)
    apart = cdiv(steps, split_steps) if token_tiles == 1 else 1
    partials = x.new_empty(apart, count, stack.rows, dtype=torch.float32) if apart > 1 else None
    scales, early = stack.scales if encoding.scale_words else None, dependent_launch.supported(x.device)
    ahead = min(split_steps, tiling.prefetched_bytes // (apart * stack.rows * 4 * WORDS.value))
    row_bytes, x_bytes = 4 * (WORDS.value + encoding.scale_words), encoding.step * x.itemsize
    stages = hardware.stages_that_fit(x.device, tiling.stages, tiling.channels * row_bytes + tiling.tokens * x_bytes)
    _product_kernel[token_tiles * runs, apart](
        x.contiguous(), stack.codes, scales, stack.factors, stack.bias, out, partials, stack.arrivals,
        routes.order, routes.tiles, routes.weights, count, ahead, len(stack.codes), stack.rows, stack.depth,
        encoding.code, encoding.step_group, encoding.byte_scales, encoding.step, encoding.scale_words, split_steps,
        routes.visits, *(stack.activation or (None, None, None)), tiling.tokens, tiling.channels,
        hardware.is_hopper(x.device), early,
        num_warps=tiling.warps, num_stages=stages, launch_pdl=early,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count", "ahead"])
def _product_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_weights: tl.tensor,
    count: tl.tensor,
    ahead: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    STEP: tl.constexpr,
    SCALE_WORDS: tl.constexpr,
    SPLIT_STEPS: tl.constexpr,
    VISITS: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HOPPER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With a `LIMIT`, the rows are gates and ups, and the output is their SwiGLU.

    A program prefetches the weights of its first `ahead` steps.
    """
    RUNS: tl.constexpr = (ROWS + CHANNELS - 1) // CHANNELS
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    SPLITS: tl.constexpr = (STEPS + SPLIT_STEPS - 1) // SPLIT_STEPS
    WHOLE: tl.constexpr = SPLITS * SPLIT_STEPS * STEP == DEPTH
    tile, run = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS
    expert, first, end = 0, tile * TOKENS, count
    if tiles is not None:
        await_inputs(USE_PDL)
        if order is None:
            expert, first, end = tl.load(tiles + tile).to(tl.int64), tile, tile + 1
        else:
            tiles += 4 * tile
            expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
        if first >= end or expert >= EXPERTS:
            return
    codes += expert * (STEPS * ROWS * WORDS)
    if scales is not None:
        scales += expert * (STEPS * SCALE_WORDS * ROWS)
    if USE_PDL and ROWS >= CHANNELS and ROWS % 4 == 0:
        own, row = tl.program_id(1) * SPLIT_STEPS, tl.minimum(run * CHANNELS, ROWS - CHANNELS)
        ahead = tl.minimum(ahead, STEPS - own)
        prefetch(codes + (own * ROWS + row) * WORDS, ahead, ROWS * WORDS, 4 * WORDS * CHANNELS)
        if scales is not None:
            prefetch(scales + own * (SCALE_WORDS * ROWS) + row, ahead * SCALE_WORDS, ROWS, 4 * CHANNELS)
    channels = run * CHANNELS + tl.arange(0, CHANNELS)
    rows = channels if ROWS % CHANNELS == 0 else tl.minimum(channels, ROWS - 1)
    row_factors = tl.load(factors + expert * ROWS + rows)[:, None]
    if tiles is None:
        await_inputs(USE_PDL)
    pairs = first + tl.arange(0, TOKENS)
    present = pairs < end
    if order is not None:
        pairs = tl.load(order + pairs, present, 0)
    columns = tl.arange(0, STEP)[None, :]
    x += (pairs // VISITS).to(tl.int64)[:, None] * DEPTH + columns
    codes += rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]

    total = tl.zeros((CHANNELS, TOKENS), tl.float32)
    for turn in range(SPLITS if partials is None else 1):
        part = tl.zeros((CHANNELS, TOKENS), tl.float32)
        for within in range(SPLIT_STEPS):  # if the loop could be empty, ptxas would run its products one at a time
            step = (tl.program_id(1) + turn) * SPLIT_STEPS + within
            inside = present[:, None] if WHOLE else present[:, None] & (columns < DEPTH - step * STEP)
            right = tl.load(x + step * STEP, inside, 0.0)
            step = step if WHOLE else tl.minimum(step, STEPS - 1)
            words, offsets = tl.load(codes + step * (ROWS * WORDS)), step * (SCALE_WORDS * ROWS) + rows
            if HOPPER:
                # Triton 3.6 leaves the last step's products in flight here, then overwrites the registers they read.
                tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, pack=1)
            held: tl.tuple = ()
            for word in tl.static_range(SCALE_WORDS):
                held += (tl.load(scales + offsets + word * ROWS),)
            left = widen(thread_words(words), held, CODE, GROUP, BYTE_SCALES, right.dtype)
            part = tl.dot(left, right.T, part, "ieee")
        total = part if SPLITS == 1 or partials is not None else total + part

    stored = present[None, :] & (channels < ROWS)[:, None]
    if partials is not None:  # the last program to arrive adds up
        partials += pairs[None, :] * ROWS + channels[:, None]
        tl.store(partials + tl.program_id(1) * count * ROWS, total, stored)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + run, 1) < SPLITS - 1:
            return
        tl.store(arrivals + run, 0)
        total = tl.zeros((CHANNELS, TOKENS), tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(partials + split * count * ROWS, stored, 0.0, cache_modifier=".cg")
    if bias is None:
        total *= row_factors
    else:
        total = tl.fma(total, row_factors, tl.load(bias + expert * ROWS + rows)[:, None])
    if pair_weights is not None:
        total *= tl.load(pair_weights + pairs, present, 0)[None, :]
    if LIMIT is None:
        tl.store(out + pairs.to(tl.int64)[None, :] * ROWS + channels[:, None], total, stored)
    else:
        gate, up = total.reshape(CHANNELS // 16, 2, RUN, TOKENS).permute(0, 2, 3, 1).split()
        middle = swiglu(gate, up, LIMIT, SLOPE, UP_OFFSET).reshape(CHANNELS // 2, TOKENS)
        halved = run * (CHANNELS // 2) + tl.arange(0, CHANNELS // 2)[:, None]
        out += pairs.to(tl.int64)[None, :] * (ROWS // 2) + halved
        tl.store(out, middle, present[None, :] & (halved < ROWS // 2))
