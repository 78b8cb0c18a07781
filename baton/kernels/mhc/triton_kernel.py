"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs, prefetch_lines, release_then_await
from baton.kernels.gemm.activations import Input, Rows
from baton.kernels.gemm.activations.triton_kernel import round_row
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.hardware import COMPILED
from baton.kernels.mhc.operands import MhcWeights, Streams
from baton.kernels.sizes import cdiv, next_power_of_2

# A token's gates: 4 weights with which the next sublayer reads, 4 with which this one writes, a 4 x 4 mix [from, to].
GATES = 24

_GATES = tl.constexpr(GATES)
_WRITE = tl.constexpr(4)
_MIX = tl.constexpr(8)
# A row of partial sums: the projection, then the squares of the streams, then the squares of what was read.
_SUMS = tl.constexpr(32)
_STREAM_SQUARES = tl.constexpr(GATES)
_READ_SQUARES = tl.constexpr(GATES + 1)

_BLOCK_COLUMNS = 64
_FEW_TOKENS = 256
# Every block of columns has a sum of its own, and each run of this many is added in order. With few tokens, a program
# takes one block to fill the GPU, and the second kernel adds the runs. With many, it takes a run. The bits are equal.
_RUN = 4


def mix_streams_triton(streams: Streams) -> tuple[Tensor, Tensor]:
    values, read, _ = _launch_mix(streams, None)
    return values, read


def enter_sublayer_triton(streams: Streams, weights: MhcWeights) -> tuple[Input, Streams]:
    values, read, sums = _launch_mix(streams, weights.projection, reads=not weights.reads_own_gates)
    tokens, width = read.shape
    gates, rounded = torch.empty_like(streams.gates), Rows.empty_like(read) if weights.rounds_input else None
    if tokens:
        _finish_kernel[(2 * tokens,)](
            sums,
            values if weights.reads_own_gates else None,
            read,
            *(rounded[:2] if rounded else (None, None)),
            weights.norm_gain,
            weights.bias,
            weights.scales,
            gates,
            weights.norm_eps,
            weights.gate_eps,
            ROUNDS=weights.sinkhorn_rounds,
            WIDTH=width,
            BLOCK_WIDTH=next_power_of_2(width),
            RUNS=sums.shape[1],
            BLOCK_RUNS=next_power_of_2(sums.shape[1]),
            PIECES=sums.shape[2],
            USE_PDL=dependent_launch.supported(read.device),
            launch_pdl=dependent_launch.supported(read.device),
            num_warps=8 if weights.reads_own_gates else 4,
            enable_fp_fusion=False,
        )
    return Input(read, rounded), Streams(values, gates)


def _launch_mix(streams: Streams, projection: Tensor | None, reads: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    values, gates, pending = streams
    tokens, _, width = values.shape
    block_tokens, pieces = (16, _RUN) if tokens <= _FEW_TOKENS else (32, 1)
    runs = cdiv(width, _RUN * _BLOCK_COLUMNS)
    mixed = values if pending is None else torch.empty_like(values)
    read = empty_rows(values, tokens, width)
    sums = gates.new_empty(tokens, runs, pieces, _SUMS.value)
    if tokens:
        _mix_kernel[(runs * pieces, cdiv(tokens, block_tokens))](
            values,
            gates,
            pending,
            projection,
            mixed,
            read if reads else None,
            sums,
            tokens,
            WIDTH=width,
            PARTS=1 if projection is None else len(projection),
            STEPS=_RUN // pieces,
            BLOCK_TOKENS=block_tokens,
            BLOCK_COLUMNS=_BLOCK_COLUMNS,
            USE_PDL=dependent_launch.supported(read.device),
            launch_pdl=dependent_launch.supported(read.device),
            num_warps=4,
            num_stages=1,
            enable_fp_fusion=False,  # the compiler would fuse differently for each tiling
        )
    return mixed, read, sums


@triton.jit(do_not_specialize=["tokens"])
def _mix_kernel(
    values: tl.tensor,
    gates: tl.tensor,
    pending: tl.tensor,
    projection: tl.tensor,
    mixed: tl.tensor,
    read: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    split = tl.program_id(0)
    token = (tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    live = token < tokens
    gate = gates + tl.minimum(token, tokens - 1) * _GATES
    # The parts of one gate's row lie eight apart, where one thread holds both of their products.
    padded_row = tl.arange(0, PARTS * _SUMS)[:, None]
    gate_row = padded_row // (8 * PARTS) * 8 + padded_row % 8
    matrix_row = padded_row // 8 % PARTS * _GATES + gate_row

    projected = tl.zeros((_SUMS, BLOCK_TOKENS), tl.float32)
    stream_squares = tl.zeros((BLOCK_TOKENS,), tl.float32)
    read_squares = tl.zeros((BLOCK_TOKENS,), tl.float32)
    if STEPS > 1:
        await_inputs(USE_PDL)
        if USE_PDL:  # registers hold only one step's loads, which are too few to keep memory busy
            present, line = tl.minimum(token, tokens - 1), tl.arange(0, 4 * STEPS)[None, :]
            starts = tl.minimum((split * STEPS + line % STEPS) * BLOCK_COLUMNS, WIDTH - 1)
            prefetch_lines(values + (present * 4 + line // STEPS) * WIDTH + starts)
            if pending is not None:
                starts = tl.minimum((split * STEPS + tl.arange(0, STEPS)[None, :]) * BLOCK_COLUMNS, WIDTH - 1)
                prefetch_lines(pending + present * WIDTH + starts)
    for step in range(STEPS):
        column = (split * STEPS + step) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        inside = live & (column < WIDTH)
        in_streams = token * 4 * WIDTH + column
        in_rows = token * WIDTH + column
        # Every load comes before the first store or product, so that their latencies overlap.
        if projection is not None:
            in_matrix = (gate_row < _GATES) & (column < WIDTH)
            matrices = _load_streams(projection + matrix_row * 4 * WIDTH + column, in_matrix, WIDTH)
        if STEPS == 1:  # the weights are on their way meanwhile
            if USE_PDL:  # so are the streams, which the last sublayer's weights have pushed out of L2
                first = token * 4 * WIDTH + split * BLOCK_COLUMNS + tl.arange(0, 4)[None, :] * WIDTH
                prefetch_lines(values + tl.minimum(first, tokens * 4 * WIDTH - 1))
                prefetch_lines(gate + tl.arange(0, 2)[None, :] * (_GATES - 1))
            await_inputs(USE_PDL)
        x = _load_streams(values + in_streams, inside, WIDTH)
        if pending is not None:
            output = tl.load(pending + in_rows, inside, 0.0).to(tl.float32)
            x = (_mix(x, output, gate, 0), _mix(x, output, gate, 1), _mix(x, output, gate, 2), _mix(x, output, gate, 3))
        if read is not None:
            total = _weigh(x, gate, 1).to(x[0].dtype)
            tl.store(read + in_rows, total, inside)
        if pending is not None:
            for stream in tl.static_range(4):
                tl.store(mixed + in_streams + stream * WIDTH, x[stream], inside)
        if projection is not None:
            if read is not None:
                read_squares += tl.sum(_add_square(total, 0.0), 1)
            stream_squares += tl.sum(_add_square(x[3], _add_square(x[2], _add_square(x[1], _add_square(x[0], 0.0)))), 1)
            block = tl.zeros((PARTS * _SUMS, BLOCK_TOKENS), tl.float32)
            # As a left operand the streams would be mixed a second time, in the tensor cores' register layout.
            for stream in tl.static_range(4):
                block = tl.dot(matrices[stream], x[stream].T, block, input_precision="ieee")
            projected += tl.sum(block.reshape(_SUMS // 8, PARTS, 8, BLOCK_TOKENS), 1).reshape(_SUMS, BLOCK_TOKENS)

    if projection is not None:
        row = sums + (token * tl.num_programs(0) + split) * _SUMS
        lane = tl.arange(0, _SUMS)[None, :]
        tl.store(row + lane, projected.T, live & (lane < _GATES))
        tl.store(row + _STREAM_SQUARES, stream_squares[:, None], live)
        tl.store(row + _READ_SQUARES, read_squares[:, None], live)


@triton.jit
def _load_streams(first: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + WIDTH, mask, 0.0),
        tl.load(first + 2 * WIDTH, mask, 0.0),
        tl.load(first + 3 * WIDTH, mask, 0.0),
    )


@triton.jit
def _weigh(x: tl.tuple, weights: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    total = tl.load(weights) * x[0].to(tl.float32)
    for stream in tl.static_range(1, 4):
        total = tl.fma(tl.load(weights + stream * STRIDE), x[stream].to(tl.float32), total)
    return total


@triton.jit
def _mix(x: tl.tuple, output: tl.tensor, gate: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    return tl.fma(tl.load(gate + _WRITE + TO), output, _weigh(x, gate + _MIX + TO, 4)).to(x[0].dtype)


@triton.jit
def _add_square(x: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.fma(x.to(tl.float32), x.to(tl.float32), total)


@triton.jit
def _add_up(cells: tl.tensor, mask: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """The sum over runs, given a pointer into each one's first piece."""
    total = tl.load(cells, mask, 0.0)
    for piece in tl.static_range(1, PIECES):
        total += tl.load(cells + piece * _SUMS, mask, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _finish_kernel(
    sums: tl.tensor,
    own_streams: tl.tensor,
    read: tl.tensor,
    codes: tl.tensor,
    code_scales: tl.tensor,
    norm_gain: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    gates: tl.tensor,
    norm_eps: tl.tensor,
    gate_eps: tl.tensor,
    ROUNDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    PIECES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Two programs a token, so that the norm does not wait for Sinkhorn's chain of divisions.

    They are neighbours, so that in a large step some programs load while others divide.
    """
    token = tl.program_id(0).to(tl.int64) // 2
    run = tl.arange(0, BLOCK_RUNS)
    row, real = sums + (token * RUNS + run) * (PIECES * _SUMS), run < RUNS
    if tl.program_id(0) % 2 == 0:
        lane = tl.arange(0, _SUMS)
        scale = tl.load(scales + (lane >= _WRITE).to(tl.int32) + (lane >= _MIX).to(tl.int32))
        offset = tl.load(bias + lane, lane < _GATES, 0.0)
        release_then_await(USE_PDL)
        totals = _add_up(row[:, None] + lane, real[:, None] & (lane <= _STREAM_SQUARES), PIECES)
        stream_squares = tl.sum(tl.where(lane == _STREAM_SQUARES, totals, 0.0))
        logits = totals * tl.rsqrt(stream_squares / (4 * WIDTH) + norm_eps) * scale + offset
        opening = tl.sigmoid(tl.where(lane < _MIX, logits, 0.0))
        tl.store(gates + token * _GATES + lane, tl.where(lane < _WRITE, opening + gate_eps, 2 * opening), lane < _MIX)
        cell = _MIX + tl.arange(0, 16)
        mix = _sinkhorn(tl.gather(logits, cell, 0).reshape(4, 4), gate_eps, ROUNDS)
        tl.store(gates + token * _GATES + cell, mix.reshape(16))
    else:
        column = tl.arange(0, BLOCK_WIDTH)
        inside = column < WIDTH
        gain = tl.load(norm_gain + column, inside, 0.0)
        if own_streams is not None:
            read_scale, offsets = tl.load(scales), _load_streams(bias, True, 1)
        release_then_await(USE_PDL)
        if own_streams is None:
            x = tl.load(read + token * WIDTH + column, inside, 0.0)
            read_squares = _add_up(row + _READ_SQUARES, real, PIECES)
        else:
            streams = _load_streams(own_streams + token * 4 * WIDTH + column, inside, WIDTH)
            mean_square = _add_up(row + _STREAM_SQUARES, real, PIECES) / (4 * WIDTH)
            factor = tl.rsqrt(mean_square + norm_eps) * read_scale
            x = tl.zeros((BLOCK_WIDTH,), tl.float32)
            for stream in tl.static_range(4):
                logit = _add_up(row + stream, real, PIECES) * factor + offsets[stream]
                x += (1 / (1 + tl.exp(-logit)) + gate_eps) * streams[stream].to(tl.float32)
            read_squares = tl.sum(x * x)
        normed = x.to(tl.float32) * tl.rsqrt(read_squares / WIDTH + norm_eps) * gain.to(tl.float32)
        normed = normed.to(read.dtype.element_ty)
        tl.store(read + token * WIDTH + column, normed, inside)
        if codes is not None:
            tl.store(codes + token * WIDTH + column, round_row(normed.to(tl.float32), code_scales + token), inside)


@triton.jit
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """The rounds are one long chain. So they leave the matrix alone, and track what each line has been divided by."""
    mix = tl.exp(logits - tl.max(logits, 1)[:, None])
    mix = mix / tl.sum(mix, 1)[:, None] + eps
    rows, columns = _lines(mix, 4, 1), _lines(mix, 1, 4)
    row_sums = tl.full((4,), 1.0, tl.float32)
    column_sums = _sums(row_sums, row_sums, rows, eps)
    for _ in range(ROUNDS - 1):
        row_sums = _sums(row_sums, column_sums, columns, eps)
        column_sums = _sums(column_sums, row_sums, rows, eps)
    return mix / row_sums[:, None] / column_sums[None, :]


@triton.jit
def _lines(mix: tl.tensor, BETWEEN: tl.constexpr, WITHIN: tl.constexpr) -> tl.tuple:
    lines: tl.tuple = ()
    for line in tl.static_range(4):
        lines += (tl.gather(mix.reshape(16), line * BETWEEN + tl.arange(0, 4) * WITHIN, 0),)
    return lines


@triton.jit
def _sums(own: tl.tensor, across: tl.tensor, lines: tl.tuple, eps: tl.tensor) -> tl.tensor:
    """What each row, or each column, has been divided by after one more turn."""
    if COMPILED:  # a division would also check the range
        factors = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [across], tl.float32, True, 1)
    else:
        factors = 1 / across
    total = eps * own
    for line in tl.static_range(4):
        total = tl.fma(lines[line], tl.gather(factors, tl.full((4,), line, tl.int32), 0), total)
    return total
