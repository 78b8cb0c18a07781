"""Sums whose bits do not depend on how a kernel spreads their terms over threads."""

import triton
import triton.language as tl

from baton.kernels.hardware import COMPILED


@triton.jit
def to_fixed_point(terms: tl.tensor) -> tl.tensor:
    """Terms from 0 to 1 as integers, of which up to 256 can be added."""
    return (terms + 1.0).to(tl.uint32, bitcast=True) - 0x3F800000


@triton.jit
def from_fixed_point(total: tl.tensor) -> tl.tensor:
    return total.to(tl.float32) * 2.0**-23


@triton.jit
def in_plain_order(operand: tl.tensor) -> tl.tensor:
    """Hides that an operand was widened from narrower codes. Triton would otherwise reorder its product's terms."""
    if COMPILED and operand.dtype.primitive_bitwidth == 16:
        operand = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [operand], operand.dtype, False, 2)
    return operand
