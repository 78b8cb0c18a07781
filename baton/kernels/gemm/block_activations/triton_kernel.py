"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.operands import E4M3_MAX, LEAST_PEAK
from baton.kernels.gemm.activations.triton_kernel import clamped_swiglu, to_e4m3
from baton.kernels.gemm.block_activations.operands import BLOCK
from baton.kernels.sizes import cdiv

_PROGRAM_BLOCKS = 16


def quantise_blocks_triton(x: Tensor, swiglu_limit: float | None = None) -> Rows:
    x, width = Rows.unrounded(x).values, x.shape[1] // (1 if swiglu_limit is None else 2)
    values = x.new_empty(len(x), width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), cdiv(width, BLOCK.value), dtype=torch.float32)
    grid = len(x), cdiv(scales.shape[1], _PROGRAM_BLOCKS)
    early, sizes = dependent_launch.supported(x.device), (width, scales.shape[1], _PROGRAM_BLOCKS)
    _blocks_kernel[grid](x, x.stride(0), values, scales, swiglu_limit, *sizes, early, launch_pdl=early)
    return Rows(values, scales, x.dtype)


@triton.jit
def _blocks_kernel(
    source: tl.tensor,
    source_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    swiglu_limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    PROGRAM_BLOCKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * PROGRAM_BLOCKS + tl.arange(0, PROGRAM_BLOCKS)[:, None]
    columns = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    source += token * source_stride + columns
    release_then_await(USE_PDL)
    x = tl.load(source, columns < WIDTH, 0).to(tl.float32)
    if swiglu_limit is not None:
        x = clamped_swiglu(x, tl.load(source + WIDTH, columns < WIDTH, 0).to(tl.float32), swiglu_limit)
    least = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), LEAST_PEAK) * (1 / E4M3_MAX)
    exponents = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    tl.store(scales + token * BLOCKS + blocks, exponents.to(tl.float32, bitcast=True), blocks < BLOCKS)
    rounded = to_e4m3(x * (0x7F000000 - exponents).to(tl.float32, bitcast=True))
    tl.store(values + token * WIDTH + columns, rounded, columns < WIDTH)
