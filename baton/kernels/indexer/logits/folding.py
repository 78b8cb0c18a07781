"""*Folds* the indexer's 128-wide rows to E4M3 with one power-of-two scale each, which passes through the rectifier.

That is exact for FP8 rows, and for FP4 rows whose four scales lie within 2^14 of each other. Past that, the values of
the smallest blocks move by at most 2^-17 of the row's largest. Hopper's tensor cores add FP8 products to about 13 bits:
sums of FP4 products seldom need more, and FP8 rows' scores come out within about 2e-4 of their size.
That makes the order of channels matter, so both kernels take `shuffle_channels` for FP4 rows. With `sum_heads` they
agree to the bit.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton.kernels.gemm.activations.operands import E4M3_MAX

WIDTH = gl.constexpr(128)

# E2M1's eight magnitudes, as pairs of float16, times a factor and rounded to E4M3.
_TABLE = gl.constexpr(
    "{ .reg .b32 pair; .reg .b16 bytes<4>;"
    + "".join(
        f"mov.b32 pair, {pair}; mul.rn.f16x2 pair, pair, $2; cvt.rn.satfinite.e4m3x2.f16x2 bytes{i}, pair;"
        for i, pair in enumerate((0x38000000, 0x3E003C00, 0x42004000, 0x46004400))
    )
    + "mov.b32 $0, {bytes0, bytes1}; mov.b32 $1, {bytes2, bytes3}; }"
)
# `prmt` looks four magnitudes up at once, and gathers their signs from the word and from a copy moved by one code.
_LOOK_UP = gl.constexpr("""{
.reg .b32 picks, moved, first, second, signs;
and.b32 picks, $2, 0x77777777;
prmt.b32 first, $6, $10, picks;
shr.u32 picks, picks, 16;
prmt.b32 second, $6, $10, picks;
shl.b32 moved, $2, 4;
prmt.b32 signs, moved, $2, 0x5140;
lop3.b32 first, first, signs, 0x80808080, 0xF8;
prmt.b32 signs, moved, $2, 0x7362;
lop3.b32 $1, second, signs, 0x80808080, 0xF8;
mov.b32 $0, first;
}""")


@triton.jit
def fold_floats(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rows [N, 128] as E4M3, and their scales."""
    rows = rows.to(tl.float32)
    least = tl.maximum(tl.max(tl.abs(rows), 1) * (1 / E4M3_MAX), 2.0**-126)
    exponents = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    rows *= (0x7F000000 - exponents).to(tl.float32, bitcast=True)[:, None]
    return rows.to(tl.float8e4nv), exponents.to(tl.float32, bitcast=True)


@gluon.jit
def fold_fp4(words: gl.tensor, exponents: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Like `fold_floats` for FP4 rows, given words of codes [N, 4, 4] and scale bytes [N, 4]."""
    COUNT: gl.constexpr = words.shape[0]
    exponents = exponents.to(gl.int32)
    largest = gl.max(exponents, 1)
    factors = gl.maximum(21 + exponents - largest[:, None], 0) * 0x04000400  # 64 for the largest block, as float16s
    low, high = gl.inline_asm_elementwise(_TABLE, "=r,=r,r", [factors], (gl.int32, gl.int32), True, 1)
    operands = [_four_times(words, words), _four_times(low[:, :, None], words), _four_times(high[:, :, None], words)]
    first, second = gl.inline_asm_elementwise(_LOOK_UP, "=r,=r" + ",r" * 12, operands, (gl.int8, gl.int8), True, 4)
    rows = gl.join(first, second).reshape(COUNT, 16, 4, 2).permute(0, 1, 3, 2).reshape(COUNT, WIDTH)
    return rows.to(gl.float8e4nv, bitcast=True), (largest << 23).to(gl.float32, bitcast=True) * (1 / 64)


@gluon.jit
def _four_times(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Repeats an operand, because inline assembly that returns four bytes in a register takes four of each input."""
    values = gl.broadcast(values, like)[0]
    twice = gl.join(values, values)
    return gl.join(twice, twice)


@triton.jit
def shuffle_channels(rows: tl.tensor) -> tl.tensor:
    """Interleave the four blocks, four channels at a time: what a thread holds of a left operand is then one block."""
    COUNT: tl.constexpr = rows.shape[0]
    return rows.reshape(COUNT, 4, 8, 4).permute(0, 2, 1, 3).reshape(COUNT, WIDTH)


@gluon.jit
def sum_heads(products: gl.tensor, weights: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    """Rectified, weighted sums [keys, TOKENS]. Column (head // 2, token, head % 2) belongs to that head and token.

    Heads form four chains of multiply-adds, each within one thread however many tokens there are.
    """
    KEYS: gl.constexpr = products.shape[0]
    weights = gl.broadcast(weights[None, :], products)[0]
    doubled = products + gl.abs(products)  # a maximum would run at half the rate
    chains = _chain(_by_chain(doubled, TOKENS), _by_chain(weights, TOKENS), None)
    return gl.sum(gl.sum(chains.reshape(KEYS, TOKENS, 2, 2), 2), 2) * 0.5


@gluon.jit
def _by_chain(columns: gl.tensor, TOKENS: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = columns.shape[0]
    EIGHTS: gl.constexpr = columns.shape[1] // (8 * TOKENS)
    return columns.reshape(KEYS, EIGHTS, 4, TOKENS, 2).permute(0, 3, 2, 1, 4).reshape(KEYS, 4 * TOKENS, 2 * EIGHTS)


@gluon.jit
def _chain(terms: gl.tensor, weights: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Add terms * weights along the last axis to `total`, which may be None."""
    KEYS: gl.constexpr = terms.shape[0]
    CHAINS: gl.constexpr = terms.shape[1]
    HALF: gl.constexpr = terms.shape[2] // 2
    if HALF == 1:
        first, second = terms.split()
        first_weight, second_weight = weights.split()
        total = first * first_weight if total is None else gl.fma(first, first_weight, total)
        result = gl.fma(second, second_weight, total)
    else:
        first, second = terms.reshape(KEYS, CHAINS, HALF, 2).split()
        first_weight, second_weight = weights.reshape(KEYS, CHAINS, HALF, 2).split()
        result = _chain(second, second_weight, _chain(first, first_weight, total))
    return result
