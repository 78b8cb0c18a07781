"""Engram: hash each token's last few ids, gather those rows of an FP8 table, and gate the result into the streams."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sizes import next_power_of_2

SCALE_BLOCK = 32
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_NON_NEGATIVE = tl.constexpr(2**63 - 1)  # only ids that were never written make a hash overflow
_MIN_MATCH = tl.constexpr(1e-6)


class NgramHash(NamedTuple):
    """Constants of all Engram layers. Columns run over n-gram lengths from 2, and within a length over heads."""

    multipliers: Tensor  # [layers, longest n-gram], int64
    primes: Tensor  # [layers, columns], int64
    offsets: Tensor  # [layers, columns], int64
    pad_id: int


def hash_ngrams(ids: Tensor, block_table: Tensor, rows: Tensor, positions: Tensor, constants: NgramHash) -> Tensor:
    """Table addresses, int64 [layers, T, columns], of the n-grams that end at each token.

    `ids` [blocks, block tokens] is paged, and already holds these tokens. An n-gram is padded from the point where it
    meets a negative id or the start of the sequence. Whatever `ids` holds, addresses lie in the table.
    """
    run = hash_ngrams_triton if dispatch.runs_triton(ids) else hash_ngrams_torch
    return run(ids, block_table, rows, positions, constants)


def gather_rows(table: Tensor, scales: Tensor, addresses: Tensor, dtype: torch.dtype) -> Tensor:
    """Dequantise the rows at addresses [T, columns] of an E4M3 table with E8M0 scale bytes, side by side."""
    return (gather_rows_triton if dispatch.runs_triton(addresses) else gather_rows_torch)(
        table, scales, addresses, dtype
    )


def add_gated_value(streams: Tensor, keys_value: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Add a value to each of streams [T, M, width], gated by how well the stream matches its key under gain [M, width].

    A row of `keys_value` is the M keys, then the value.
    """
    run = add_gated_value_triton if dispatch.runs_triton(streams) else add_gated_value_torch
    return run(streams, keys_value, gain, eps)


def hash_ngrams_torch(
    ids: Tensor, block_table: Tensor, rows: Tensor, positions: Tensor, constants: NgramHash
) -> Tensor:
    longest, block_tokens = constants.multipliers.shape[1], ids.shape[1]
    earlier = positions[:, None] - torch.arange(longest, device=ids.device)
    clamped = earlier.clamp(min=0)
    recent = ids[block_table[rows[:, None], clamped // block_tokens], clamped % block_tokens]
    padded = ((earlier < 0) | (recent < 0)).cumsum(1) > 0
    products = recent.masked_fill(padded, constants.pad_id) * constants.multipliers[:, None]
    for age in range(1, longest):
        products[..., age] ^= products[..., age - 1]
    hashes = products[..., 1:].repeat_interleave(constants.primes.shape[1] // (longest - 1), 2)
    return (hashes & _NON_NEGATIVE.value) % constants.primes[:, None] + constants.offsets[:, None]


def gather_rows_torch(table: Tensor, scales: Tensor, addresses: Tensor, dtype: torch.dtype) -> Tensor:
    values = table.view(torch.uint8)[addresses].view(torch.float8_e4m3fn).float().unflatten(2, (-1, SCALE_BLOCK))
    return (values * scales[addresses].view(torch.float8_e8m0fnu).float()[..., None]).flatten(1).to(dtype)


def add_gated_value_torch(streams: Tensor, keys_value: Tensor, gain: Tensor, eps: float) -> Tensor:
    x, width = streams.float(), streams.shape[2]
    keys, value = keys_value.float().unflatten(1, (-1, width)).split([len(gain), 1], 1)
    match = (x * gain * keys).sum(2) * torch.rsqrt(x.square().mean(2) + eps) * torch.rsqrt(keys.square().mean(2) + eps)
    root = (match.abs() * width**-0.5).clamp(min=_MIN_MATCH.value).sqrt().copysign(match)
    return (x + root.sigmoid()[..., None] * value).to(streams.dtype)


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
    hashes &= _NON_NEGATIVE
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
    root = tl.sqrt(tl.maximum(tl.abs(match) * WIDTH**-0.5, _MIN_MATCH))
    gate = tl.sigmoid(tl.where(match.to(tl.int32, bitcast=True) < 0, -root, root))
    tl.store(updated + row * WIDTH + column, x + gate * value.to(tl.float32), inside)
