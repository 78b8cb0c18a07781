"""The assembly that unpacks cached rows to bfloat16."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_FP4_PTX = gl.constexpr(
    "{ .reg .b32 even, odd, pair; and.b32 even, $8, 0x0F0F0F0F; shr.b32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;"
    # The product leaves two copies of each code, one of which supplies the sign and the other the magnitude.
    + "".join(
        f"prmt.b32 pair, even, odd, {0x8480 + 0x101 * i}; mul.lo.u32 pair, pair, 0x1040;"
        f"and.b32 pair, pair, 0x81C081C0; mul.rn.bf16x2 pair, pair, $9; mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair;"
        for i in range(4)
    )
    + "}"
)
_FP8_PTX = gl.constexpr(
    "{ .reg .b32 pair;"
    # Each byte is sign-extended to 16 bits, then shifted so that its fields land in a bfloat16's.
    + "".join(
        f"prmt.b32 pair, $4, 0, {0x9180 + 0x2222 * i}; shl.b32 pair, pair, 4;"
        f"and.b32 pair, pair, 0x87F087F0; mul.rn.bf16x2 pair, pair, $5; mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair;"
        for i in range(2)
    )
    + "}"
)


@gluon.jit
def unpack_fp4(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """[..., 2, 2, 2]: each word's eight E2M1 values, times 2^-126 and a factor given as bfloat16 bits."""
    a, b, c, d, e, f, g, h = gl.inline_asm_elementwise(
        _FP4_PTX, "=h," * 8 + "r,r", [words, factors * 0x10001], (gl.bfloat16,) * 8, True, 1
    )
    return gl.join(gl.join(gl.join(a, e), gl.join(c, g)), gl.join(gl.join(b, f), gl.join(d, h)))


@gluon.jit
def unpack_fp8(words: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """[..., 2, 2]: each word's four E4M3 values, times 2^-120 and a factor given as bfloat16 bits."""
    a, b, c, d = gl.inline_asm_elementwise(
        _FP8_PTX, "=h," * 4 + "r,r", [words, factors * 0x10001], (gl.bfloat16,) * 4, True, 1
    )
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.jit
def fp8_factors(exponents: gl.tensor) -> gl.tensor:
    return gl.minimum(exponents + 112, 254) << 7


@gluon.jit
def fp4_factors(scales: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    if CODEC[2]:
        factors = gl.minimum(scales + 118, 254) << 7
    else:
        fields = (scales << 20 & 0x7F00000).to(gl.float32, bitcast=True)
        factors = (fields * 2.0**120 * 2.0**118).to(gl.int32, bitcast=True) >> 16
    return factors
