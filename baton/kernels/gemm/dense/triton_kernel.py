"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm import hopper
from baton.kernels.gemm.dense.operands import DenseMatrix
from baton.kernels.gemm.paired_rows import gated_silu_of_pairs
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.hardware import COMPILED
from baton.kernels.sizes import cdiv, next_power_of_2


def _tiling(tokens: int, dtype: torch.dtype) -> tuple[int, int, int, int, int]:
    """Tokens, channels, depth, warps and stages. Warming up the powers of two compiles every variant."""
    if dtype == torch.float32:
        return 32, 64, 32, 4, 2
    if tokens <= 64:
        return max(16, next_power_of_2(tokens)), 64, 128, 4, 3
    return 128, 128, 64, 8, 3


def dense_linear_triton(x: Tensor, matrix: DenseMatrix, float32: bool = False) -> Tensor:
    values, bias, gated = matrix
    x = x if x.ndim == 3 else x[:, None]
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, groups, depth = x.shape
    out = empty_rows(x, tokens, len(values) // (2 if gated else 1), dtype=torch.float32 if float32 else x.dtype)
    if not tokens:
        return out
    if x.itemsize == 2 and hopper.takes(values) and hardware.runs_gluon(x.device):
        hopper.multiply(x, values, out, bias=bias, gated=gated)
        return out
    *tile, warps, stages = _tiling(tokens, x.dtype)
    width, early = len(values) // groups, dependent_launch.supported(x.device)
    _tile_kernel[cdiv(tokens, tile[0]), cdiv(width, tile[1]), groups](
        x, values, bias, out, tokens, *x.stride()[:2], width, depth, groups, gated, *tile, early,
        num_warps=warps, num_stages=stages, launch_pdl=early,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _tile_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    token_stride: tl.tensor,
    group_stride: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One tile of the output for each program, transposed so that a tile can be as few as 16 tokens."""
    group, columns = tl.program_id(2), tl.arange(0, BLOCK_K)[None, :]
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    rows = group * WIDTH + (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)) % WIDTH
    present = tokens < token_count
    x += tokens[:, None] * token_stride + group * group_stride + columns
    weights += rows[:, None].to(tl.int64) * DEPTH + columns
    await_inputs(USE_PDL)
    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        inside = columns < (BLOCK_K if DEPTH % BLOCK_K == 0 else DEPTH - start)
        left, right = tl.load(weights + start, inside, 0.0), tl.load(x + start, present[:, None] & inside, 0.0)
        if not COMPILED:  # the interpreter multiplies bfloat16 wrongly
            left, right = left.to(tl.float32), right.to(tl.float32)
        total = tl.dot(left, right.T, total, "ieee")
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)[:, None]
    if GATED:
        total = gated_silu_of_pairs(total)
    OUTPUTS: tl.constexpr = WIDTH // 2 if GATED else WIDTH
    channels = tl.program_id(1) * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    tl.store(out + (tokens[None, :] * GROUPS + group) * OUTPUTS + channels, total, present & (channels < OUTPUTS))
