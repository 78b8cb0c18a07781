"""The portable Triton kernel and its launch.

Weights are the left operand, because only that one may come from registers. Where K is split, one tile of tokens gives
each split a program, and more take the splits in turn. Both add the splits' sums in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.packed.layout import WORDS
from baton.kernels.gemm.packed.operands import LEAST_CHANNELS, PackedStack, Routes
from baton.kernels.gemm.packed.widening import thread_words, widen
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.swiglu import swiglu
from baton.kernels.sizes import cdiv


def tile_tokens(load: float, dtype: torch.dtype) -> int:
    """`load` is the rows that a matrix may meet."""
    return 16 if dtype == torch.float32 or load <= 16 else 64


def multiply(x: Tensor, stack: PackedStack, routes: Routes) -> Tensor:
    count, steps, encoding = len(x) * routes.visits, stack.codes.shape[1], stack.encoding
    tokens = routes.tile_pairs or tile_tokens(count, x.dtype)
    channels, stages = (LEAST_CHANNELS, 1 if x.dtype == torch.float32 else 4) if tokens == 16 else (128, 3)
    token_tiles, splits = (cdiv(count, tokens), stack.splits) if routes.tiles is None else (len(routes.tiles), 1)
    split_steps, out = cdiv(steps, splits), x.new_empty(count, stack.outputs)
    apart = cdiv(steps, split_steps) if token_tiles == 1 else 1
    partials = x.new_empty(apart, count, stack.rows, dtype=torch.float32) if apart > 1 else None
    stage_bytes = channels * 4 * (WORDS.value + encoding.scale_words) + tokens * encoding.step * x.itemsize
    _product_kernel[token_tiles * cdiv(stack.rows, channels), apart](
        x.contiguous(), stack.codes, stack.scales, stack.factors, stack.bias, out, partials, stack.arrivals,
        routes.order, routes.tiles, routes.weights, count, len(stack.codes), stack.rows, stack.depth, encoding,
        split_steps, routes.visits, stack.activation, tokens, channels, hardware.is_hopper(x.device),
        num_warps=channels // 16, num_stages=hardware.stages_that_fit(x.device, stages, stage_bytes),
        **dependent_launch.options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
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
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    SPLIT_STEPS: tl.constexpr,
    VISITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HOPPER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    STEP: tl.constexpr = ENCODING.step
    SCALE_WORDS: tl.constexpr = ENCODING.scale_words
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
    scales += expert * (STEPS * SCALE_WORDS * ROWS)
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
            left = widen(thread_words(words), held, ENCODING, right.dtype)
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
    if ACTIVATION is None:
        tl.store(out + pairs.to(tl.int64)[None, :] * ROWS + channels[:, None], total, stored)
    else:
        gate, up = total.reshape(CHANNELS // 16, 2, RUN, TOKENS).permute(0, 2, 3, 1).split()
        middle = swiglu(gate, up, ACTIVATION.limit, ACTIVATION.slope, ACTIVATION.up_offset).reshape(
            CHANNELS // 2, TOKENS
        )
        halved = run * (CHANNELS // 2) + tl.arange(0, CHANNELS // 2)[:, None]
        out += pairs.to(tl.int64)[None, :] * (ROWS // 2) + halved
        tl.store(out, middle, present[None, :] & (halved < ROWS // 2))
