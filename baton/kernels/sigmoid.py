"""The logistic function, for kernels that are bound by their arithmetic."""

import triton
import triton.language as tl

from baton.kernels.hardware import COMPILED

_PTX = tl.constexpr("""{
mul.f32 $0, $1, 0fBFB8AA3B; // -log2(e)
ex2.approx.ftz.f32 $0, $0;
add.f32 $0, $0, 1.0;
rcp.approx.ftz.f32 $0, $0;
}""")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Of float32, in four instructions. `tl.sigmoid` takes twelve, to return subnormal numbers where this returns 0."""
    return tl.inline_asm_elementwise(_PTX, "=f,f", [x], tl.float32, True, 1) if COMPILED else tl.sigmoid(x)
