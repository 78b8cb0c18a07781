"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.engram.operands import MIN_MATCH, NON_NEGATIVE, SCALE_BLOCK, NgramHash
from baton.kernels.sizes import next_power_of_2

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


def hash_ngrams_triton(
    ids: Tensor, block_table: Tensor, rows: Tensor, positions: Tensor, constants: NgramHash
) -> Tensor:
    layers, columns = constants.primes.shape
    addresses = constants.primes.new_empty(layers, len(positions), columns)
    if addresses.numel():
        _hash_kernel[(len(positions), layers)](
            ids,
            block_table,
            block_table.stride(0),
            rows,
            positions,
            *constants,
            addresses,
            BLOCK_TOKENS=ids.shape[1],
            LONGEST=constants.multipliers.shape[1],
            COLUMNS=columns,
            BLOCK_COLUMNS=next_power_of_2(columns),
            num_warps=1,
        )
    return addresses


def gather_rows_triton(table: Tensor, scales: Tensor, addresses: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, columns), width = addresses.shape, table.shape[1]
    gathered = addresses.new_empty(tokens, columns * width, dtype=dtype)
    if tokens:
        blocks = next_power_of_2(columns), next_power_of_2(width // SCALE_BLOCK)
        _gather_kernel[(tokens,)](table, scales, addresses, gathered, columns, width, *blocks, num_warps=8)
    return gathered


def add_gated_value_triton(streams: Tensor, keys_value: Tensor, gain: Tensor, eps: float) -> Tensor:
    tokens, count, width = streams.shape
    updated = torch.empty_like(streams)
    if tokens:
        _gate_kernel[(tokens * count,)](
            streams, keys_value, gain, updated, eps, count, width, next_power_of_2(width), num_warps=8
        )
    return updated


@triton.jit(do_not_specialize=["table_stride", "pad_id"], do_not_specialize_on_alignment=["rows", "positions"])
def _hash_kernel(
    ids: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    multipliers: tl.tensor,
    primes: tl.tensor,
    offsets: tl.tensor,
    pad_id: tl.tensor,
    addresses: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    LONGEST: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    token, layer = tl.program_id(0), tl.program_id(1)
    blocks = block_table + tl.load(rows + token).to(tl.int64) * table_stride
    position = tl.load(positions + token)
    column = tl.arange(0, BLOCK_COLUMNS)
    oldest = column // (COLUMNS // (LONGEST - 1)) + 1
    hashes = tl.zeros((BLOCK_COLUMNS,), tl.int64)
    unbroken = position >= 0
    for age in tl.static_range(LONGEST):
        earlier = tl.maximum(position - age, 0)
        block = tl.load(blocks + earlier // BLOCK_TOKENS).to(tl.int64)
        recent = tl.load(ids + block * BLOCK_TOKENS + earlier % BLOCK_TOKENS)
        unbroken &= (position >= age) & (recent >= 0)
        product = tl.where(unbroken, recent, pad_id).to(tl.int64) * tl.load(multipliers + layer * LONGEST + age)
        hashes ^= tl.where(age <= oldest, product, 0)
    hashes &= NON_NEGATIVE
    inside = column < COLUMNS
    prime = tl.load(primes + layer * COLUMNS + column, inside, 1)
    offset = tl.load(offsets + layer * COLUMNS + column, inside)
    tl.store(addresses + (layer * tl.num_programs(0) + token) * COLUMNS + column, hashes % prime + offset, inside)


@triton.jit(do_not_specialize_on_alignment=["addresses"])
def _gather_kernel(
    table: tl.tensor,
    scales: tl.tensor,
    addresses: tl.tensor,
    gathered: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_COLUMNS)[:, None, None]
    group = tl.arange(0, BLOCK_SCALES)[None, :, None]
    channel = group * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, None, :]
    inside = (column < COLUMNS) & (group < WIDTH // _SCALE_BLOCK)
    entry = tl.program_id(0).to(tl.int64) * COLUMNS + column
    address = tl.load(addresses + entry, column < COLUMNS, 0)
    values = tl.load(table + address * WIDTH + channel, inside).to(tl.float32)
    exponent = tl.load(scales + address * (WIDTH // _SCALE_BLOCK) + group, inside).to(tl.int32)
    scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)  # byte 0 is a subnormal
    tl.store(gathered + entry * WIDTH + channel, values * scale, inside)


@triton.jit
def _gate_kernel(
    streams: tl.tensor,
    keys_value: tl.tensor,
    gain: tl.tensor,
    updated: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    stream = row % STREAMS
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    keys = keys_value + row // STREAMS * (STREAMS + 1) * WIDTH + column
    x = tl.load(streams + row * WIDTH + column, inside, 0.0).to(tl.float32)
    key = tl.load(keys + stream * WIDTH, inside, 0.0).to(tl.float32)
    value = tl.load(keys + STREAMS * WIDTH, inside, 0.0)
    match = tl.sum(x * tl.load(gain + stream * WIDTH + column, inside, 0.0) * key)
    match = match * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
    root = tl.sqrt(tl.maximum(tl.abs(match) * WIDTH**-0.5, MIN_MATCH))
    gate = tl.sigmoid(tl.where(match.to(tl.int32, bitcast=True) < 0, -root, root))
    tl.store(updated + row * WIDTH + column, x + gate * value.to(tl.float32), inside)
