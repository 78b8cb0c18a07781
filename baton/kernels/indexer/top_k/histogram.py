"""A program's histogram in shared memory. Compiled, `tl.histogram` does work for every bin of every element.

There must be at least as many elements as threads, since one that several threads held would be counted by each.
"""

import triton
import triton.language as tl

from baton.kernels.hardware import COMPILED

BITS = tl.constexpr(11)
BINS = tl.constexpr(1 << BITS.value)
MOST_WARPS = BINS.value // 4 // 32  # each thread clears and reads four bins of its own

_DECLARE = tl.constexpr(f"{{ .shared .align 16 .b32 bins[{BINS.value + 1}]; mov.u32 $0, bins; }}")
_CLEAR = tl.constexpr("st.shared.v4.b32 [$1], {0, 0, 0, 0}; // $0")
_COUNT = tl.constexpr("red.shared.add.u32 [$1], 1; // $0")
_READ = tl.constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")


@triton.jit
def allocate_bins() -> tl.tensor:
    return tl.inline_asm_elementwise(_DECLARE, "=r", [], tl.uint32, is_pure=False, pack=1) if COMPILED else 0


@triton.jit
def histogram(bins: tl.tensor, digits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Place i of result j is how many of the unsigned `digits` equal 4i + j. Those past the bins are left out."""
    if COMPILED:
        fours = bins + 16 * tl.arange(0, BINS // 4)
        tl.inline_asm_elementwise(_CLEAR, "=r,r", [fours], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        places = bins + 4 * tl.minimum(digits, BINS)  # a spare bin costs less than a branch
        tl.inline_asm_elementwise(_COUNT, "=r,r", [places], tl.int32, is_pure=False, pack=1)
        tl.debug_barrier()
        counts = tl.inline_asm_elementwise(_READ, "=r,=r,=r,=r,r", [fours], (tl.int32,) * 4, is_pure=False, pack=1)
    else:
        even, odd = tl.histogram(digits.to(tl.int32), BINS, digits < BINS).reshape(BINS // 4, 2, 2).split()
        counts = even.split()[0], odd.split()[0], even.split()[1], odd.split()[1]
    return counts
