"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.deltanet.convolution.operands import NORM_EPS, Convolution
from baton.kernels.deltanet.step import Step, load_span
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.exact_sum import from_fixed_point, to_fixed_point
from baton.kernels.hardware import COMPILED
from baton.kernels.sigmoid import sigmoid
from baton.kernels.sizes import cdiv, next_power_of_2

_LONG_TILE = 32
_LONG_RUN = 8 if COMPILED else 2  # tokens that a thread takes in turn; the interpreter is slow at turns


def convolve_triton(projected: Tensor, weights: Convolution, recent: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    heads, early = weights.heads, dependent_launch.supported(projected.device)
    mixed = projected.new_empty(step.row_count, heads.channels)
    gate_inputs = projected.shape[1] - heads.channels
    if weights.decay_rate is None:  # the rows are aligned for the product that reads them
        gates = projected.new_empty(step.row_count, cdiv(gate_inputs, 16) * 16)[:, :gate_inputs]
    else:
        gates = projected.new_empty(step.row_count, 2, heads.value_count, dtype=torch.float32)
    tile = next_power_of_2(2 * step.max_drafts + 1) if step.is_decode else _LONG_TILE
    run, warps = (1, max(1, tile // 8)) if step.is_decode else (_LONG_RUN, 2)
    tiles = None if step.is_decode else step.even_tiles(tile).places
    _convolve_kernel[(len(step.spans if tiles is None else tiles) * (2 * heads.key_count + heads.value_count + 1),)](
        projected, weights.taps, weights.decay_rate, weights.decay_bias, recent, step.reached, mixed, gates,
        step.spans, tiles, step.block_table, step.block_table.stride(0), projected.stride(0),
        0 if step.reached is None else step.reached.stride(0), *heads, gate_inputs, gates.stride(0),
        next_power_of_2(gate_inputs), len(weights.taps), step.max_drafts, next_power_of_2(recent.shape[1]),
        step.block_tokens, tile, run, early, num_warps=warps, launch_pdl=early, enable_fp_fusion=False,
    )  # fmt: skip
    return mixed, gates


@triton.jit
def _inputs_at(positions: tl.tensor, columns: tl.tensor, wanted: tl.tensor, origins: tl.tuple) -> tl.tensor:
    """[positions, columns]: from this step's projection, or from the snapshot for what came before it."""
    new, new_stride, old, old_stride, start = origins
    rows = tl.where(positions >= start, new + positions.to(tl.int64) * new_stride, old + positions * old_stride)
    return tl.load(rows[:, None] + columns[None, :], wanted & (positions >= 0)[:, None], 0)


@triton.jit
def _activate(
    columns: tl.tensor, length: tl.tensor, origins: tl.tuple, taps: tl.tensor, mixed: tl.tensor, first: tl.tensor,
    stop: tl.tensor, TAPS: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a head's results for a tile, scaled to any `length`. `mixed` is the row of the tile's `first` position.

    A thread takes RUN tokens in turn, so that it loads and widens most inputs only once.
    """
    offsets = tl.arange(0, TILE // RUN) * RUN
    inputs: tl.tuple = ()
    for index in tl.static_range(1 - TAPS, RUN):
        positions = first + offsets + index
        inputs += (_inputs_at(positions, columns, (positions < stop)[:, None], origins),)
    taps = tl.broadcast_to(taps + columns[None, :], inputs[0].shape)  # loaded in the inputs' layout
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + tap * CHANNELS).to(tl.float32),)
    for token in tl.static_range(RUN):
        if first + token < stop:  # beside a prompt, a stream's tile has one token
            total = inputs[token].to(tl.float32) * weights[0]
            for tap in tl.static_range(1, TAPS):
                total = tl.fma(inputs[token + tap].to(tl.float32), weights[tap], total)
            total *= sigmoid(total)
            if length is not None:
                total *= (tl.rsqrt(_sum_of_squares(total) + NORM_EPS) * length)[:, None]
            rows = (offsets + token)[:, None]
            tl.store(mixed + rows * CHANNELS + columns[None, :], total, first + rows < stop)


@triton.jit
def _sum_of_squares(rows: tl.tensor) -> tl.tensor:
    """The same for any number of rows, which decides how the kernel lays them out."""
    squares = rows * rows
    largest = tl.maximum(tl.max(squares, 1), 1e-30)
    return from_fixed_point(tl.sum(to_fixed_point(squares * (1 / largest)[:, None]), 1)) * largest


@triton.jit
def softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    # log(1 + small) loses its digits as small vanishes, which is where heads with long memories work.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(z, 0) + tl.where(small < 0.02, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["block_table", "table_stride"])
def _convolve_kernel(
    projected: tl.tensor,
    taps: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    recent: tl.tensor,
    reached: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    STRIDE: tl.constexpr,
    REACHED_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GATE_INPUTS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_LANES: tl.constexpr,
    TAPS: tl.constexpr,
    DRAFTS: tl.constexpr,
    KEPT_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    RUN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One tile of tokens and one part of the columns: a query, key or value head, or all the gates."""
    parts: tl.constexpr = 2 * KEY_HEADS + VALUE_HEADS + 1
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    inputs: tl.constexpr = channels + GATE_INPUTS
    block_size: tl.constexpr = (TAPS - 1 + DRAFTS) * inputs
    sequence, part, tile = tl.program_id(0) // parts, tl.program_id(0) % parts, 0
    await_inputs(USE_PDL)
    if tiles is not None:
        sequence, tile = tl.load(tiles + 2 * sequence), tl.load(tiles + 2 * sequence + 1)
    token, start, certain, stop, replayed, source, target, table_row = load_span(spans, sequence)
    first = start - replayed + tile * TILE
    if (first >= stop) | (start == stop):
        return
    # Both are where position 0 would be, if it were counted from the snapshot's first row or the step's.
    old = recent + source * block_size - (start - replayed - (TAPS - 1)).to(tl.int64) * inputs
    origins = (projected + (token - start) * STRIDE, STRIDE, old, tl.full([], inputs, tl.int64), start)
    row = token + (sequence + 1) * DRAFTS + (first - start)
    mixed += row * channels
    blocks = block_table + table_row * table_stride
    keeping = (recent, blocks, target, first, tile, start, certain, stop)

    if part < 2 * KEY_HEADS:
        key_columns = part * KEY_DIM + tl.arange(0, KEY_DIM)
        length = tl.where(part < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        _activate(key_columns, length, origins, taps, mixed, first, stop, TAPS, channels, TILE, RUN)
        _keep(key_columns, origins, keeping, None, 0, inputs, TAPS, DRAFTS, KEPT_ROWS, BLOCK_TOKENS, TILE)
    elif part < parts - 1:
        value_columns = 2 * KEY_HEADS * KEY_DIM + (part - 2 * KEY_HEADS) * VALUE_DIM + tl.arange(0, VALUE_DIM)
        _activate(value_columns, None, origins, taps, mixed, first, stop, TAPS, channels, TILE, RUN)
        _keep(value_columns, origins, keeping, None, 0, inputs, TAPS, DRAFTS, KEPT_ROWS, BLOCK_TOKENS, TILE)
    else:
        offsets, lanes = tl.arange(0, TILE), tl.arange(0, GATE_LANES)
        real = (first + offsets < stop)[:, None] & (lanes < GATE_INPUTS)[None, :]
        raw = _inputs_at(first + offsets, channels + lanes, real, origins).to(tl.float32)
        if decay_rate is not None:
            rate, bias = tl.load(decay_rate + lanes % VALUE_HEADS), tl.load(decay_bias + lanes % VALUE_HEADS)
            log_decay = -rate[None, :] * softplus(raw + bias[None, :])
            raw = tl.where((lanes < VALUE_HEADS)[None, :], tl.sigmoid(raw), log_decay)
        tl.store(gates + (row + offsets)[:, None] * GATE_STRIDE + lanes[None, :], raw, real)
        _keep(
            channels + lanes, origins, keeping, reached, REACHED_STRIDE, inputs, TAPS, DRAFTS, KEPT_ROWS, BLOCK_TOKENS,
            TILE,
        )  # fmt: skip


@triton.jit
def _keep(
    columns: tl.tensor, origins: tl.tuple, keeping: tl.tuple, reached: tl.tensor, REACHED_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, TAPS: tl.constexpr, DRAFTS: tl.constexpr, KEPT_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Write the snapshots of the blocks whose last token is in this tile.

    The sequence's first block may be the one it continues from. Only the first tile reads that, so the first tile
    writes it, and does so last.
    """
    recent, blocks, target, first, tile, start, certain, stop = keeping
    first_index, last = start // BLOCK_TOKENS, tl.minimum(first + TILE, stop)
    index = tl.where(last == stop, (stop - 1) // BLOCK_TOKENS, last // BLOCK_TOKENS - 1)
    lowest = tl.maximum(first // BLOCK_TOKENS, first_index + tl.minimum(tile, 1))
    index = tl.where(tile == 0, tl.maximum(index, first_index), index)
    kept = tl.arange(0, KEPT_ROWS)
    while index >= lowest:
        block = target
        if index != first_index:
            block = tl.load(blocks + index).to(tl.int64)
        end = tl.minimum((index + 1) * BLOCK_TOKENS, stop)
        state_position = tl.minimum(end, certain)
        positions = state_position - (TAPS - 1) + kept
        wanted = (positions < end)[:, None] & (columns < INPUTS)[None, :]
        values = _inputs_at(positions, columns, wanted, origins)
        tl.debug_barrier()  # other threads may still be reading these rows
        tl.store(recent + (block * (TAPS - 1 + DRAFTS) + kept[:, None]) * INPUTS + columns[None, :], values, wanted)
        if reached is not None:
            tl.store(reached + block * REACHED_STRIDE, state_position)
        index -= 1
