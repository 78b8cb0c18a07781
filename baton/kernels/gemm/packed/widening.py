"""Turns packed codes into the left operand of a product, in registers. `layout.py` describes them."""

import triton
import triton.language as tl

from baton.kernels.gemm.packed.layout import BYTE_SCALE_TOP, LIFT_BITS
from baton.kernels.hardware import COMPILED

# Pairs of bfloat16. Adding negative zeros changes nothing.
_ONES, _SIXTEENTHS, _NEGATIVE = tl.constexpr(0x3F803F80), tl.constexpr(0x3D803D80), tl.constexpr(0x80008000)


@triton.jit
def widen(
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    ROWS: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One step's weights [rows, step], without their factors. A row's first word of `scales` is at its offset."""
    count: tl.constexpr = words.shape[0]
    PAIRS: tl.constexpr = 2 if CODE == "e4m3" else 4
    even, odd = words.to(tl.uint32).reshape(count, 4, 2, 2).split()
    by_parity = (even.split(), odd.split())
    pairs: tl.tuple = ()
    for index in tl.static_range(4 * PAIRS):
        group = 8 * index // GROUP
        if scales is None:
            scale = tl.full((count, 1), LIFT_BITS, tl.uint32)
        else:
            scale = tl.load(scales + offsets + group // (4 if BYTE_SCALES else 1) * ROWS).to(tl.uint32)[:, None]
            if BYTE_SCALES:
                scale = (scale >> group % 4 * 8 & 0xFF | BYTE_SCALE_TOP) << 20
        pairs += (_widen_pair(by_parity[index // PAIRS % 2][index // PAIRS // 2], scale, index % PAIRS, CODE, DTYPE),)
    # Joins leave every value in its thread's registers. Indexing with an arange would go through shared memory.
    for _ in tl.static_range(2 + PAIRS // 2):
        joined: tl.tuple = ()
        for index in tl.static_range(len(pairs) // 2):
            joined += (tl.join(pairs[index], pairs[index + len(pairs) // 2]),)
        pairs = joined
    return pairs[0].reshape(count, 4, 2, 4 * PAIRS).permute(0, 3, 1, 2).reshape(count, 32 * PAIRS)


@triton.jit
def _widen_pair(
    word: tl.tensor, scale: tl.tensor, PAIR: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The two weights numbered PAIR in each word, along a new last axis."""
    INTEGER: tl.constexpr = CODE == "int4" or CODE == "uint4"
    RAISED: tl.constexpr = 4 * (PAIR % 2) if INTEGER else 0  # a byte's high nibble stays in place, 16 times too large
    if INTEGER:
        codes = word >> 8 * (PAIR // 2) & 0x000F000F << RAISED
    elif CODE == "e4m3":
        codes = word << 8 - 8 * PAIR & 0x80008000 | (word >> 4 if PAIR else word << 4) & 0x07F007F0
    elif PAIR < 2:
        codes = word << 3 * PAIR & 0x81C081C0
    else:
        codes = word << 4 - PAIR & 0x80008000 | (word << 6 if PAIR == 2 else word >> 3) & 0x01C001C0

    if COMPILED and tl.bfloat16 == DTYPE:  # both halves at once, with a single rounding
        scales = (scale >> 16) * 0x10001
        lowered = _fma(scales, _SIXTEENTHS, _NEGATIVE) if RAISED else scales
        if CODE == "uint4":
            both = _fma(_fma(codes, _ONES, (scale & 15) * (0x10001 << RAISED) | _NEGATIVE), lowered, _NEGATIVE)
        elif CODE == "int4":  # the zero point is a power of two, so its product with the scale is exact
            both = _fma(codes, lowered, _fma(scales, 0x00080008 | _NEGATIVE, _NEGATIVE))
        else:
            both = _fma(codes, scales, _NEGATIVE)
        weights = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        low = (codes << 16 >> RAISED).to(tl.float32, bitcast=True)
        high = (codes >> 16 << 16 >> RAISED).to(tl.float32, bitcast=True)
        if INTEGER:
            zero = ((scale & 15) << 16).to(tl.float32, bitcast=True)
            low, high = low - zero, high - zero
        factor = (scale >> 4 << 4).to(tl.float32, bitcast=True)
        weights = tl.join((low * factor).to(DTYPE), (high * factor).to(DTYPE))
    return weights


@triton.jit
def _fma(first: tl.tensor, second: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """Of words that each hold two bfloat16. The second and third may be constants."""
    operands = [first, tl.cast(second, tl.uint32), tl.cast(addend, tl.uint32)]
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, pack=1)
