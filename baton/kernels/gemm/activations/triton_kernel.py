"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.activations.operands import E4M3_MAX, LEAST_PEAK, Rows
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.hardware import COMPILED
from baton.kernels.sizes import next_power_of_2


def quantise_triton(x: Tensor, groups: int = 1, count: Tensor | None = None) -> Rows:
    """With `count`, an integer on the device, later rows are left unwritten."""
    return _launch(x, groups, x.shape[1] // groups, limit=None, rounded=True, count=count)


def swiglu_triton(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    return _launch(both, 1, both.shape[1] // 2, limit=float(limit), rounded=rounded)


def _launch(
    x: Tensor, groups: int, width: int, *, limit: float | None, rounded: bool, count: Tensor | None = None
) -> Rows:
    x = Rows.unrounded(x).values
    values = empty_rows(x, len(x), groups * width, dtype=torch.float8_e4m3fn if rounded else x.dtype)
    scales = x.new_empty(len(x), groups, dtype=torch.float32) if rounded else None
    block, early = next_power_of_2(width), dependent_launch.supported(x.device)
    if len(x):
        _rows_kernel[len(x), groups](
            x, values, scales, count, x.stride(0), limit, width, block, early,
            num_warps=min(16, max(1, block // 1024)), launch_pdl=early,
        )  # fmt: skip
    return Rows(values, scales, x.dtype)


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, limit)
    return gate / (1 + tl.exp(-gate)) * tl.minimum(tl.maximum(up, -limit), limit)


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    if COMPILED:
        rounded = x.to(tl.float8e4nv)
    else:  # the interpreter's own cast loses carries and ties
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        rounded = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return rounded


@triton.jit
def row_scale(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale of a row whose largest magnitude is `peak`, and its inverse."""
    least = tl.maximum(peak, LEAST_PEAK) * (1 / E4M3_MAX)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)


@triton.jit
def round_row(x: tl.tensor, stored_scale: tl.tensor) -> tl.tensor:
    """A float32 row, whose padding is zero, in E4M3."""
    scale, inverse = row_scale(tl.max(tl.abs(x)))
    tl.store(stored_scale, scale)
    return to_e4m3(x * inverse)


@triton.jit
def _rows_kernel(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    source_stride: tl.tensor,
    swiglu_limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = token * tl.num_programs(1) + group
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source += token * source_stride + group * WIDTH + columns
    release_then_await(USE_PDL)
    if count is not None:  # noqa: SIM102, as only this test is decided at compile time
        if token >= tl.load(count):
            return
    x = tl.load(source, inside, 0).to(tl.float32)
    if swiglu_limit is not None:
        x = clamped_swiglu(x, tl.load(source + WIDTH, inside, 0).to(tl.float32), swiglu_limit)
    if scales is not None:
        x = round_row(x, scales + row)
    tl.store(values + row * WIDTH + columns, x, inside)
