"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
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


def mix_streams_triton(streams: Streams) -> tuple[Tensor, Tensor]:
    values, read, _ = _launch_mix(streams, None, None)
    return values, read


def enter_sublayer_triton(streams: Streams, weights: MhcWeights, splits: int | None = None) -> tuple[Tensor, Streams]:
    """`splits` caps how many programs share a token's columns. By default it follows the number of tokens."""
    values, read, sums = _launch_mix(streams, weights.projection, splits, reads=not weights.reads_own_gates)
    tokens, width = read.shape
    gates = torch.empty_like(streams.gates)
    if tokens:
        _finish_kernel[(tokens, 2)](
            sums,
            values if weights.reads_own_gates else None,
            read,
            weights.norm_gain,
            weights.bias,
            weights.scales,
            gates,
            weights.norm_eps,
            weights.gate_eps,
            ROUNDS=weights.sinkhorn_rounds,
            WIDTH=width,
            BLOCK_WIDTH=next_power_of_2(width),
            SPLITS=sums.shape[1],
            BLOCK_SPLITS=next_power_of_2(sums.shape[1]),
            USE_PDL=dependent_launch.supported(read.device),
            launch_pdl=dependent_launch.supported(read.device),
            num_warps=8 if weights.reads_own_gates else 4,
        )
    return read, Streams(values, gates)


def _launch_mix(
    streams: Streams, projection: Tensor | None, splits: int | None, reads: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    values, gates, pending = streams
    tokens, _, width = values.shape
    # A few tokens need many programs to fill the GPU. Many tokens need fewer partial sums and projection reads.
    block_tokens, default_splits = (16, 80) if tokens <= _FEW_TOKENS else (32, 20)
    column_blocks = cdiv(width, _BLOCK_COLUMNS)
    steps = cdiv(column_blocks, splits or default_splits)
    splits = cdiv(column_blocks, steps)
    mixed = values if pending is None else torch.empty_like(values)
    read = values.new_empty(tokens, width)
    sums = gates.new_empty(tokens, splits, _SUMS.value)
    if tokens:
        _mix_kernel[(splits, cdiv(tokens, block_tokens))](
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
            STEPS=steps,
            BLOCK_TOKENS=block_tokens,
            BLOCK_COLUMNS=_BLOCK_COLUMNS,
            USE_PDL=dependent_launch.supported(read.device),
            launch_pdl=dependent_launch.supported(read.device),
            num_warps=4,
            num_stages=1,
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
    await_inputs(USE_PDL)
    split = tl.program_id(0)
    token = (tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    live = token < tokens
    gate = gates + tl.minimum(token, tokens - 1) * _GATES
    padded_row = tl.arange(0, PARTS * _SUMS)[:, None]
    matrix_row = padded_row // _SUMS * _GATES + padded_row % _SUMS

    projected = tl.zeros((PARTS * _SUMS, BLOCK_TOKENS), tl.float32)
    stream_squares = tl.zeros((BLOCK_TOKENS,), tl.float32)
    read_squares = tl.zeros((BLOCK_TOKENS,), tl.float32)
    for step in range(STEPS):
        column = (split * STEPS + step) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        inside = live & (column < WIDTH)
        in_streams = token * 4 * WIDTH + column
        in_rows = token * WIDTH + column
        # Every load comes before the first store or product, so that their latencies overlap.
        x = _load_streams(values + in_streams, inside, WIDTH)
        if projection is not None:
            in_matrix = (padded_row % _SUMS < _GATES) & (column < WIDTH)
            matrices = _load_streams(projection + matrix_row * 4 * WIDTH + column, in_matrix, WIDTH)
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
                read_squares += tl.sum(_square(total), 1)
            stream_squares += tl.sum(_square(x[0]) + _square(x[1]) + _square(x[2]) + _square(x[3]), 1)
            # As a left operand the streams would be mixed a second time, in the tensor cores' register layout.
            for stream in tl.static_range(4):
                projected = tl.dot(matrices[stream], x[stream].T, projected, input_precision="ieee")

    if projection is not None:
        row = sums + (token * tl.num_programs(0) + split) * _SUMS
        lane = tl.arange(0, _SUMS)[None, :]
        tl.store(row + lane, tl.sum(projected.reshape(PARTS, _SUMS, BLOCK_TOKENS), 0).T, live & (lane < _GATES))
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
        total += tl.load(weights + stream * STRIDE) * x[stream].to(tl.float32)
    return total


@triton.jit
def _mix(x: tl.tuple, output: tl.tensor, gate: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    return (_weigh(x, gate + _MIX + TO, 4) + tl.load(gate + _WRITE + TO) * output).to(x[0].dtype)


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * x.to(tl.float32)


@triton.jit
def _finish_kernel(
    sums: tl.tensor,
    own_streams: tl.tensor,
    read: tl.tensor,
    norm_gain: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    gates: tl.tensor,
    norm_eps: tl.tensor,
    gate_eps: tl.tensor,
    ROUNDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Two programs a token, so that the norm does not wait for Sinkhorn's chain of divisions."""
    await_inputs(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)
    row = sums + (token * SPLITS + split) * _SUMS
    if tl.program_id(1) == 0:
        lane = tl.arange(0, _SUMS)
        parts = tl.load(row[:, None] + lane, (split < SPLITS)[:, None] & (lane <= _STREAM_SQUARES), 0.0)
        scale = tl.load(scales + (lane >= _WRITE).to(tl.int32) + (lane >= _MIX).to(tl.int32))
        offset = tl.load(bias + lane, lane < _GATES, 0.0)
        totals = tl.sum(parts, 0)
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
        if own_streams is None:
            x = tl.load(read + token * WIDTH + column, inside)
            gain = tl.load(norm_gain + column, inside)
            read_squares = tl.sum(tl.load(row + _READ_SQUARES, split < SPLITS, 0.0))
        else:
            streams = _load_streams(own_streams + token * 4 * WIDTH + column, inside, WIDTH)
            gain = tl.load(norm_gain + column, inside)
            mean_square = tl.sum(tl.load(row + _STREAM_SQUARES, split < SPLITS, 0.0)) / (4 * WIDTH)
            factor = tl.rsqrt(mean_square + norm_eps) * tl.load(scales)
            x = tl.zeros((BLOCK_WIDTH,), tl.float32)
            for stream in tl.static_range(4):
                logit = tl.sum(tl.load(row + stream, split < SPLITS, 0.0)) * factor + tl.load(bias + stream)
                x += (1 / (1 + tl.exp(-logit)) + gate_eps) * streams[stream].to(tl.float32)
            read_squares = tl.sum(x * x)
        normed = x.to(tl.float32) * tl.rsqrt(read_squares / WIDTH + norm_eps) * gain.to(tl.float32)
        tl.store(read + token * WIDTH + column, normed, inside)


@triton.jit
def _sinkhorn(logits: tl.tensor, eps: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    mix = tl.exp(logits - tl.max(logits, 1)[:, None])
    mix = mix / tl.sum(mix, 1)[:, None] + eps
    mix /= tl.sum(mix, 0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        mix /= tl.sum(mix, 1)[:, None] + eps
        mix /= tl.sum(mix, 0)[None, :] + eps
    return mix
