"""Turns packed codes into the left operand of a product, in registers. `layout.py` describes them."""

import triton
import triton.language as tl

from baton.kernels.gemm.packed.layout import BYTE_SCALE_TOP, LIFT_BITS
from baton.kernels.hardware import COMPILED

# Pairs of bfloat16. Adding negative zeros changes nothing.
_ONES, _SIXTEENTHS, _NEGATIVE = tl.constexpr(0x3F803F80), tl.constexpr(0x3D803D80), tl.constexpr(0x80008000)
_LOW_TWICE = tl.constexpr("{ .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, {low, low}; }")
_HIGH_TWICE = tl.constexpr("{ .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, {high, high}; }")


@triton.jit
def thread_words(words: tl.tensor) -> tl.tuple:
    """[rows, 16] -> the first, second, third and fourth word of each of a row's threads, each [rows, 4]."""
    even, odd = words.to(tl.uint32).reshape(words.shape[0], 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def widen(words: tl.tuple, scales: tl.tuple, ENCODING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """One step's weights [rows, step], without their factors, from `thread_words` and its words of scales [rows]."""
    CODE: tl.constexpr = ENCODING.code
    count: tl.constexpr = words[0].shape[0]
    PAIRS: tl.constexpr = 2 if CODE == "e4m3" else 4
    pairs: tl.tuple = ()
    for index in tl.static_range(4 * PAIRS):
        scale, doubled = _scale(scales, 8 * index // ENCODING.step_group, ENCODING.byte_scales)
        pairs += (_widen_pair(words[index // PAIRS], scale, doubled, index % PAIRS, CODE, DTYPE),)
    # Joins leave every value in its thread's registers. Indexing with an arange would go through shared memory.
    for _ in tl.static_range(2 + PAIRS // 2):
        joined: tl.tuple = ()
        for index in tl.static_range(len(pairs) // 2):
            joined += (tl.join(pairs[index], pairs[index + len(pairs) // 2]),)
        pairs = joined
    return pairs[0].reshape(count, 4, 2, 4 * PAIRS).permute(0, 3, 1, 2).reshape(count, 32 * PAIRS)


@triton.jit
def _scale(scales: tl.tuple, GROUP: tl.constexpr, BYTE_SCALES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A group's scale as a word, and as a pair of bfloat16."""
    if len(scales) == 0:
        scale, doubled = tl.cast(LIFT_BITS, tl.uint32), tl.cast((LIFT_BITS >> 16) * 0x10001, tl.uint32)
    elif BYTE_SCALES:  # two become bfloat16 at once
        word = scales[GROUP // 4].to(tl.uint32)[:, None]
        two = _select(0x0FF00FF0, word >> 4 if GROUP % 2 else word << 4, BYTE_SCALE_TOP * 0x100010)
        doubled = _doubled(two, GROUP // 2 % 2)
        scale = doubled << 16
    else:
        scale = scales[GROUP].to(tl.uint32)[:, None]
        doubled = _doubled(scale, 1)
    return scale, doubled


@triton.jit
def _select(MASK: tl.constexpr, word: tl.tensor, OTHERS: tl.constexpr) -> tl.tensor:
    """The word's bits under the mask, and the OTHERS elsewhere. The compiler would take an instruction for each."""
    if COMPILED:
        operands = [tl.cast(MASK, tl.uint32), word, tl.cast(OTHERS, tl.uint32)]
        word = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xCA;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        word = word & MASK | OTHERS
    return word


@triton.jit
def _doubled(word: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """One half of a word in both. In this form it costs no instruction, since a product can select the half."""
    if COMPILED:
        PTX: tl.constexpr = _HIGH_TWICE if HALF else _LOW_TWICE
        doubled = tl.inline_asm_elementwise(PTX, "=r,r", [word], tl.uint32, True, pack=1)
    else:
        doubled = (word >> 16 * HALF & 0xFFFF) * 0x10001
    return doubled


@triton.jit
def _widen_pair(
    word: tl.tensor, scale: tl.tensor, scales: tl.tensor, PAIR: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The two weights numbered PAIR in each word, along a new last axis."""
    INTEGER: tl.constexpr = CODE == "int4" or CODE == "uint4"
    RAISED: tl.constexpr = 4 * (PAIR % 2) if INTEGER else 0  # a byte's high nibble stays in place, 16 times too large
    if INTEGER:
        codes = word >> 8 * (PAIR // 2) & 0x000F000F << RAISED
    elif CODE == "e4m3":
        codes = word << 4 & 0x80F080F0 | word >> 4 & 0x07000700 if PAIR else word & 0x87F087F0
    elif PAIR < 2:
        codes = word << 3 * PAIR & 0x81C081C0
    else:  # the last pair has the bits that the others leave, and one product makes all its three shifts
        turned = word << 6 | word >> 26
        codes = (turned if PAIR == 2 else (turned & 0x001B001B) * 0x4108) & 0x81C081C0

    if COMPILED and tl.bfloat16 == DTYPE:  # both halves at once, with a single rounding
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
