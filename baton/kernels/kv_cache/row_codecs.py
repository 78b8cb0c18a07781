"""Triton functions that round, pack and load cached rows.

CODEC is `Rows.codec`: (bits, block, E8M0 scales, float scales, tail, Hadamard).

Rounding is spelt out in bit arithmetic, which gives the same bytes on every GPU and in the interpreter.
"""

import triton
import triton.language as tl

from baton.kernels.hardware import COMPILED
from baton.kernels.kv_cache import row_formats

_E4M3_MAX = tl.constexpr(row_formats.E4M3_MAX)
_E2M1_MAX = tl.constexpr(row_formats.E2M1_MAX)
_E8M0_FLOOR_FP8 = tl.constexpr(row_formats.E8M0_FLOOR_FP8)
_E8M0_FLOOR_FP4 = tl.constexpr(row_formats.E8M0_FLOOR_FP4)
_E4M3_FLOOR_FP4 = tl.constexpr(row_formats.E4M3_FLOOR_FP4)


@triton.jit
def encode_rows(rows: tl.tensor, CODEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Float32 rows [N, width] as int32 codes [N, blocks, block] and scale bytes [N, blocks]."""
    BITS: tl.constexpr = CODEC[0]
    BLOCK: tl.constexpr = CODEC[1]
    LIMIT: tl.constexpr = _E4M3_MAX if BITS == 8 else _E2M1_MAX
    blocks = tl.reshape(rows, (rows.shape[0], rows.shape[1] // BLOCK, BLOCK))
    sizes = tl.abs(blocks)
    peaks = tl.max(sizes, 2)
    if CODEC[2]:
        FLOOR: tl.constexpr = _E8M0_FLOOR_FP8 if BITS == 8 else _E8M0_FLOOR_FP4
        scales = ((tl.maximum(peaks, FLOOR) * (1 / LIMIT)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        sizes *= ((254 - scales) << 23).to(tl.float32, bitcast=True)[:, :, None]
    else:
        ratios = tl.div_rn(tl.maximum(peaks, _E4M3_FLOOR_FP4), tl.full(peaks.shape, LIMIT, tl.float32))
        scales = _round_to_code(tl.minimum(ratios, _E4M3_MAX), 8)
        sizes = tl.div_rn(sizes, tl.broadcast_to(_code_values(scales, 8)[:, :, None], sizes.shape))
    signs = (blocks.to(tl.int32, bitcast=True) >> (32 - BITS)) & (1 << (BITS - 1))
    return _round_to_code(tl.minimum(sizes, LIMIT), BITS) | signs, scales


@triton.jit
def decode_rows(codes: tl.tensor, scales: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    """The float32 rows [N, width] that `encode_rows` described."""
    blocks = _code_values(codes, CODEC[0]) * _scale_values(scales, CODEC)[:, :, None]
    return tl.reshape(blocks, (codes.shape[0], codes.shape[1] * codes.shape[2]))


@triton.jit
def _scale_values(scales: tl.tensor, CODEC: tl.constexpr) -> tl.tensor:
    return (scales << 23).to(tl.float32, bitcast=True) if CODEC[2] else _code_values(scales, 8)


@triton.jit
def load_rows(
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Rows [N, WIDTH] in DTYPE; zeros where a slot is negative."""
    BITS: tl.constexpr = CODEC[0]
    starts = slots.to(tl.int64)[:, None]
    held = (slots >= 0)[:, None]
    if BITS == 0:
        rows = tl.load(values + starts * WIDTH + tl.arange(0, WIDTH), held, 0.0)
    elif CODEC[3]:
        rows = _load_float_scaled(values, scales, starts, held, WIDTH, CODEC)
    elif CODEC[4]:
        rows = _load_with_tail(values, scales, starts, held, WIDTH, CODEC)
    else:
        BLOCKS: tl.constexpr = WIDTH // CODEC[1]
        BYTES: tl.constexpr = WIDTH * BITS // 8
        codes = tl.load(values + starts * BYTES + tl.arange(0, BYTES), held, 0).to(tl.int32)
        scale_bytes = tl.load(scales + starts * BLOCKS + tl.arange(0, BLOCKS), held, 0).to(tl.int32)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4)
        rows = decode_rows(tl.reshape(codes, (slots.shape[0], BLOCKS, CODEC[1])), scale_bytes, CODEC)
    return rows.to(DTYPE)


@triton.jit
def write_row(values: tl.tensor, scales: tl.tensor, slot: tl.tensor, row: tl.tensor, CODEC: tl.constexpr) -> None:
    """Pack a float32 row [1, width] into an int64 slot."""
    WIDTH: tl.constexpr = row.shape[1]
    BYTES: tl.constexpr = WIDTH * CODEC[0] // 8
    BLOCKS: tl.constexpr = WIDTH // CODEC[1]
    TAIL: tl.constexpr = CODEC[4]
    codes, scale_bytes = encode_rows(row, CODEC)
    if TAIL:
        CODED: tl.constexpr = WIDTH - TAIL
        columns, blocks = tl.arange(0, WIDTH)[None, :], tl.arange(0, BLOCKS)[None, :]
        values += slot * (WIDTH + TAIL)
        tl.store(values + columns, tl.reshape(codes, row.shape).to(tl.uint8), columns < CODED)
        bits = row.to(tl.int32, bitcast=True)
        halves = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
        tl.store(values.to(tl.pointer_type(tl.int16)) + (columns - CODED // 2), halves, columns >= CODED)
        PADDED: tl.constexpr = (BLOCKS + 3) // 4 * 4
        scales += slot * PADDED
        tl.store(scales + blocks, tl.where(blocks < CODED // CODEC[1], scale_bytes, 0).to(tl.uint8))
        if PADDED > BLOCKS:
            tl.store(scales + tl.arange(0, PADDED), 0, tl.arange(0, PADDED) >= BLOCKS)
    else:
        if CODEC[0] == 4:
            even, odd = tl.split(tl.reshape(codes, (BYTES, 2)))
            codes = even | odd << 4
        tl.store(values + slot * BYTES + tl.arange(0, BYTES), tl.reshape(codes, (BYTES,)).to(tl.uint8))
        if CODEC[3]:
            words = scales.to(tl.pointer_type(tl.int32))
            tl.store(words + slot * BLOCKS + tl.arange(0, BLOCKS)[None, :], scale_bytes << 23)
        else:
            tl.store(scales + slot * BLOCKS + tl.arange(0, BLOCKS)[None, :], scale_bytes.to(tl.uint8))


@triton.jit
def e4m3_values(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (codes.to(tl.float8e4nv, bitcast=True) if COMPILED else _code_values(codes.to(tl.int32), 8)).to(DTYPE)


@triton.jit
def _load_float_scaled(
    values: tl.tensor, scales: tl.tensor, starts: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr, CODEC: tl.constexpr
) -> tl.tensor:
    COUNT: tl.constexpr = starts.shape[0]
    BLOCKS: tl.constexpr = WIDTH // CODEC[1]
    codes = tl.load(values + starts * WIDTH + tl.arange(0, WIDTH), held, 0)
    factors = tl.load(scales.to(tl.pointer_type(tl.float32)) + starts * BLOCKS + tl.arange(0, BLOCKS), held, 0.0)
    numbers = e4m3_values(codes, tl.float32)
    return tl.reshape(tl.reshape(numbers, (COUNT, BLOCKS, CODEC[1])) * factors[:, :, None], (COUNT, WIDTH))


@triton.jit
def _load_with_tail(
    values: tl.tensor, scales: tl.tensor, starts: tl.tensor, held: tl.tensor, WIDTH: tl.constexpr, CODEC: tl.constexpr
) -> tl.tensor:
    BLOCKS: tl.constexpr = WIDTH // CODEC[1]
    CODED: tl.constexpr = WIDTH - CODEC[4]
    columns = tl.arange(0, WIDTH)[None, :]
    values += starts * (WIDTH + CODEC[4])
    codes = tl.load(values + columns, held & (columns < CODED), 0).to(tl.int32)
    scale_bytes = tl.load(scales + starts * ((BLOCKS + 3) // 4 * 4) + tl.arange(0, BLOCKS), held, 0).to(tl.int32)
    rows = decode_rows(tl.reshape(codes, (starts.shape[0], BLOCKS, CODEC[1])), scale_bytes, CODEC)
    halves = tl.load(values.to(tl.pointer_type(tl.int16)) + (columns - CODED // 2), held & (columns >= CODED), 0)
    return rows + (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _round_to_code(sizes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    MANTISSA: tl.constexpr = 3 if BITS == 8 else 1
    LEAST_NORMAL: tl.constexpr = 121 if BITS == 8 else 127
    exponents = tl.maximum(sizes.to(tl.int32, bitcast=True) >> 23, LEAST_NORMAL)
    # Adding a number whose last place is one step of the format rounds to nearest even, and leaves the step count.
    anchors = (exponents + (23 - MANTISSA)) << 23
    steps = (sizes + anchors.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - anchors
    return ((exponents - LEAST_NORMAL) << MANTISSA) + steps


@triton.jit
def _code_values(codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    # Moved into a float16's fields, a code is off by a constant factor, subnormals included.
    if BITS == 8:
        halves, factor = (codes & 0x80) << 8 | (codes & 0x7F) << 7, 256.0
    else:
        halves, factor = (codes & 8) << 12 | (codes & 7) << 9, 16384.0
    return halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * factor
