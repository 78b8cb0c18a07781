"""The Triton kernels and their launches."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.triton_kernel import clamped_swiglu, quantise_triton
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.fp4.compact_tiles import compact_tiles
from baton.kernels.moe.fp4.hopper import pipelined_product_kernel
from baton.kernels.moe.fp4.operands import Fp4Experts
from baton.kernels.moe.fp4.weights import STEP, Fp4Stack, load_e4m3, load_float32, load_nvfp4
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.sizes import cdiv, next_power_of_2

# Rows of a matrix for each program, and steps in flight.
_PIPELINED_CHANNELS, _PIPELINED_STAGES = 256, 5
_FOLDED_CHANNELS, _FOLDED_STAGES = 128, 4
_WIDEST_TILE = 128
# Programs that start while the kernel before them runs crowd on to the free multiprocessors. With this many stages,
# only two fit on each, so a lone token's launch is spread evenly.
_SPREADING_STAGES = 8


def _tile_pairs(tokens: int, top_k: int, experts: Fp4Experts, among: int) -> int:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    if not (experts.up.folded or experts.down.folded):
        return 16
    load = next_power_of_2(tokens) * top_k / among
    return next((pairs for pairs in (16, 32, 64) if 2 * load <= pairs), _WIDEST_TILE)


def fp4_moe_triton(x: Rows, chosen: Tensor, weights: Tensor, experts: Fp4Experts, among: int | None = None) -> Tensor:
    if experts.up.folded != (x.scales is not None):
        raise ValueError("rows must be quantised if the experts are folded, and only then")
    (tokens, top_k), pairs, count = chosen.shape, chosen.numel(), len(experts.up.codes)
    out = x.values.new_empty(tokens, top_k, experts.down.rows, dtype=x.dtype)
    if not tokens:
        return out
    tile, early = _tile_pairs(tokens, top_k, experts, among or count), dependent_launch.supported(out.device)
    order, tiles = sort_pairs(chosen, count, tile)
    used_tiles = functools.cache(lambda: compact_tiles(tiles))

    def multiply(rows: Rows, stack: Fp4Stack, result: Tensor, pair_weights: Tensor | None) -> None:
        matrices = stack.codes, stack.scales.view(torch.int32), stack.row_scales
        operands = rows.values, rows.scales, *matrices, result, order
        swiglu = pair_weights, float(experts.swiglu_limit)
        shape, hopper = (stack.rows, stack.depth, top_k, tile), hardware.is_hopper(out.device)
        whole = stack.rows % _PIPELINED_CHANNELS == 0 and stack.depth % STEP.value == 0
        if tile == _WIDEST_TILE and stack.folded and whole and hardware.runs_gluon(out.device):
            used, used_count = used_tiles()
            pipelined_product_kernel[(hardware.multiprocessors(out.device),)](
                *operands, used, *swiglu, used_count, *shape, _PIPELINED_CHANNELS, _PIPELINED_STAGES, launch_pdl=True
            )
        else:
            channels, stages = (_FOLDED_CHANNELS, _FOLDED_STAGES) if stack.folded else (32, 1)
            programs = len(tiles) * cdiv(stack.rows, channels)
            if stack.folded and hopper and tokens == 1 and programs <= 2 * hardware.multiprocessors(out.device):
                stages = _SPREADING_STAGES
            _product_kernel[(programs,)](
                *operands, tiles, *swiglu, rows.values.stride(0), *shape, channels, hopper, early,
                num_stages=stages, launch_pdl=early,
            )  # fmt: skip

    middle = out.new_empty(pairs, experts.down.depth)
    multiply(x, experts.up, middle, weights.contiguous())
    served = None if among is None else tiles[-1, 2:]
    rows = quantise_triton(middle, count=served) if experts.down.folded else Rows.unrounded(middle)
    multiply(rows, experts.down, out, None)
    return out


@triton.jit
def _product_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_weights: tl.tensor,
    swiglu_limit: tl.tensor,
    x_stride: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HOPPER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With `pair_weights`, the gate and up product and SwiGLU, in expert order.

    Without, the down product, in pair order.
    """
    row_tiles: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    steps: tl.constexpr = (DEPTH + STEP.value - 1) // STEP.value
    nvfp4: tl.constexpr = x_scales is None and row_scales is not None
    scale_words: tl.constexpr = 2 * ROWS if nvfp4 else ROWS  # of a step
    tiles += 4 * (tl.program_id(0) // row_tiles)
    first_row = tl.program_id(0) % row_tiles * BLOCK_N
    await_inputs(USE_PDL)
    expert, first, end = tl.load(tiles).to(tl.int64), tl.load(tiles + 1), tl.load(tiles + 2)
    codes += expert * (steps * ROWS * 64)
    scales += expert * (steps * scale_words)
    if row_scales is not None:
        row_scales += expert * ROWS
    if first >= end:
        return
    places = first + tl.arange(0, BLOCK_P)
    present = places < end
    pairs = tl.load(order + places, present, 0)
    sources = (places if pair_weights is None else pairs // TOP_K).to(tl.int64)
    rows = first_row + tl.arange(0, BLOCK_N)
    if ROWS % BLOCK_N != 0:
        rows %= ROWS
    columns = tl.arange(0, STEP)[None, :]
    x += sources[:, None] * x_stride + columns

    total = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
    for step in range(steps):
        inside = present[:, None] if DEPTH % STEP.value == 0 else present[:, None] & (columns < DEPTH - step * STEP)
        right = tl.load(x + step * STEP, inside, 0.0).T
        step_codes, step_scales = codes + step * (ROWS * 64), scales + step * scale_words
        if x_scales is None:
            # TF32 holds 16-bit activations and scaled FP4 weights exactly.
            precision: tl.constexpr = "ieee" if right.dtype == tl.float32 else "tf32"
            left = load_nvfp4(step_codes, step_scales, rows) if nvfp4 else load_float32(step_codes, step_scales, rows)
            total = tl.dot(left, right.to(tl.float32), total, precision)
        else:
            total = tl.dot(load_e4m3(step_codes, step_scales, rows, HOPPER), right, total)
    if row_scales is not None:
        total *= tl.load(row_scales + rows)[:, None]
    if x_scales is not None:
        total *= tl.load(x_scales + sources, present, 0)[None, :]

    if pair_weights is None:
        channels = first_row + tl.arange(0, BLOCK_N)[:, None]
        tl.store(out + pairs[None, :].to(tl.int64) * ROWS + channels, total, present[None, :] & (channels < ROWS))
    else:
        gate, up = total.reshape(BLOCK_N // 16, 2, RUN, BLOCK_P).permute(0, 2, 3, 1).split()
        middle = clamped_swiglu(gate, up, swiglu_limit).reshape(BLOCK_N // 2, BLOCK_P)
        middle *= tl.load(pair_weights + pairs)[None, :]
        channels = tl.multiple_of(first_row // 2, BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[:, None]
        out += places[None, :].to(tl.int64) * (ROWS // 2) + channels
        tl.store(out, middle, present[None, :] & (channels < ROWS // 2))
