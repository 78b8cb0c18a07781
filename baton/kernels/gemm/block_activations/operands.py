"""The types and constants that the reference and the kernels share."""

import triton.language as tl

BLOCK = tl.constexpr(128)
