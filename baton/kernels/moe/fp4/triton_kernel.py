"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.triton_kernel import clamped_swiglu, quantise_triton
from baton.kernels.gemm.paired_rows import RUN
from baton.kernels.moe.fp4.hopper import pipelined_product_kernel
from baton.kernels.moe.fp4.operands import Fp4Experts
from baton.kernels.moe.fp4.weights import STEP, Fp4Stack, load_e4m3, load_float32, load_nvfp4
from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.sizes import cdiv, next_power_of_2

_PIPELINED_CHANNELS, _PIPELINED_STAGES = 256, 5  # rows of a matrix for each program, and steps in flight
_NARROWEST_TILE, _WIDEST_TILE = 16, 128


def _tiling(stack: Fp4Stack, tile: int) -> tuple[int, int, int]:
    """Rows of a matrix for each program, stages, and steps to a stage.

    Narrow tiles are few, and each is one long chain of steps. So they get more programs and fewer, longer stages.
    """
    return (32, 1, 1) if not stack.folded else (64, 4, 2) if tile <= 32 else (128, 4, 1)


def _tile_pairs(tokens: int, top_k: int, experts: Fp4Experts, among: int) -> int:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    if not (experts.up.folded or experts.down.folded):
        return _NARROWEST_TILE
    load = next_power_of_2(tokens) * top_k / among
    return next((pairs for pairs in (_NARROWEST_TILE, 32, 64) if 2 * load <= pairs), _WIDEST_TILE)


def fp4_moe_triton(x: Rows, chosen: Tensor, weights: Tensor, experts: Fp4Experts, among: int | None = None) -> Tensor:
    if experts.up.folded != (x.scales is not None):
        raise ValueError("rows must be quantised if the experts are folded, and only then")
    (tokens, top_k), pairs, count = chosen.shape, chosen.numel(), len(experts.up.codes)
    out = x.values.new_empty(tokens, top_k, experts.down.rows, dtype=x.dtype)
    if not tokens:
        return out
    tile, early = _tile_pairs(tokens, top_k, experts, among or count), dependent_launch.supported(out.device)
    fits_one_tile = next_power_of_2(tokens) * top_k <= _NARROWEST_TILE
    order, tiles = (chosen.contiguous(), None) if fits_one_tile else sort_pairs(chosen, count, tile)

    def multiply(rows: Rows, stack: Fp4Stack, result: Tensor, pair_weights: Tensor | None) -> None:
        matrices = stack.codes, stack.scales.view(torch.int32), stack.row_scales
        operands = rows.values, rows.scales, *matrices, result, order
        swiglu = pair_weights, float(experts.swiglu_limit)
        shape, hopper = (stack.rows, stack.depth, top_k, tile), hardware.is_hopper(out.device)
        whole = stack.rows % _PIPELINED_CHANNELS == 0 and stack.depth % STEP.value == 0
        if tile == _WIDEST_TILE and stack.folded and whole and hardware.runs_gluon(out.device):
            pipelined_product_kernel[(hardware.multiprocessors(out.device),)](
                *operands, tiles, *swiglu, *shape, _PIPELINED_CHANNELS, _PIPELINED_STAGES, launch_pdl=True
            )
        else:
            channels, stages, unroll = _tiling(stack, tile)
            _product_kernel[((pairs if tiles is None else len(tiles)) * cdiv(stack.rows, channels),)](
                *operands, tiles, *swiglu, rows.values.stride(0), *shape, channels, unroll, count, hopper, early,
                num_stages=stages, launch_pdl=early,
            )  # fmt: skip

    middle = out.new_empty(pairs, experts.down.depth)
    multiply(x, experts.up, middle, weights.contiguous())
    served = None if among is None or tiles is None else tiles[-1, 2:]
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
    UNROLL: tl.constexpr,
    EXPERTS: tl.constexpr,
    HOPPER: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With `pair_weights`, the gate and up product and SwiGLU, in expert order.

    Without, the down product, in pair order. If all pairs fit one tile, nothing is sorted: there are no `tiles`, and
    `order` holds the pairs' experts.
    """
    row_tiles: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    steps: tl.constexpr = (DEPTH + STEP.value - 1) // STEP.value
    nvfp4: tl.constexpr = x_scales is None and row_scales is not None
    scale_words: tl.constexpr = 2 * ROWS if nvfp4 else ROWS  # of a step
    tile, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * BLOCK_N
    # The down product starts only once the up product has passed this wait, so it may find its tile before its own.
    if pair_weights is not None:
        await_inputs(USE_PDL)
    if tiles is None:  # an expert's first pair stands for it
        places = tl.arange(0, BLOCK_P)
        expert = tl.load(order + tile)
        pairs, present = places, tl.load(order + places, places < tl.num_programs(0) // row_tiles, -1) == expert
        is_used = (expert < EXPERTS) & (tl.min(tl.where(present, places, BLOCK_P)) == tile)
    else:
        expert, first, end = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
        places = first + tl.arange(0, BLOCK_P)
        present, is_used = places < end, first < end
        pairs = tl.load(order + places, present, 0)
    codes += expert.to(tl.int64) * (steps * ROWS * 64)
    scales += expert.to(tl.int64) * (steps * scale_words)
    if row_scales is not None:
        row_scales += expert * ROWS
    if pair_weights is None:
        await_inputs(USE_PDL)
    if not is_used:
        return
    sources = (places if pair_weights is None else pairs // TOP_K).to(tl.int64)
    rows = first_row + tl.arange(0, BLOCK_N)
    if ROWS % BLOCK_N != 0:
        rows %= ROWS
    columns = tl.arange(0, STEP)[None, :]
    x += sources[:, None] * x_stride + columns

    total = tl.zeros((BLOCK_N, BLOCK_P), tl.float32)
    for step in tl.range(steps, loop_unroll_factor=UNROLL):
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
        middle *= tl.load(pair_weights + pairs, present, 0)[None, :]
        channels = tl.multiple_of(first_row // 2, BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[:, None]
        out += places[None, :].to(tl.int64) * (ROWS // 2) + channels
        tl.store(out, middle, present[None, :] & (channels < ROWS // 2))
