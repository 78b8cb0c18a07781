"""The left side of an FP8 or FP4 product: rows rounded to E4M3, each with a power-of-two scale."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels import dispatch, overlap
from baton.kernels.overlap import COMPILED, await_inputs
from baton.kernels.sizes import next_power_of_2

E4M3_MAX = tl.constexpr(448.0)
LEAST_PEAK = tl.constexpr(1e-4)


class Rows(NamedTuple):
    values: Tensor  # [T, groups * K]: E4M3, or unrounded when there are no scales
    scales: Tensor | None  # float32 [T, groups]
    dtype: torch.dtype  # of the product

    @classmethod
    def unrounded(cls, x: Tensor) -> "Rows":
        return cls(x if x.stride(1) == 1 else x.contiguous(), None, x.dtype)

    def dequantised(self) -> Tensor:
        if self.scales is None:
            return self.values.float()
        return (self.values.float().unflatten(1, (self.scales.shape[1], -1)) * self.scales[:, :, None]).flatten(1)


def quantise(x: Tensor, groups: int = 1) -> Rows:
    """Round x [T, groups * K], with one scale for each group of each row."""
    return quantise_triton(x, groups) if dispatch.runs_triton(x) else quantise_torch(x, groups)


def quantise_torch(x: Tensor, groups: int = 1) -> Rows:
    grouped = x.float().unflatten(1, (groups, -1))
    least = grouped.abs().amax(2).clamp(min=LEAST_PEAK.value) * (1 / E4M3_MAX.value)
    scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return Rows((grouped / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn), scales, x.dtype)


def quantise_triton(x: Tensor, groups: int = 1, count: Tensor | None = None) -> Rows:
    """With `count`, an integer on the device, later rows are left unwritten."""
    return _launch(x, groups, x.shape[1] // groups, limit=None, rounded=True, count=count)


def swiglu(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    """silu(min(gate, limit)) * clip(up, ±limit) for both = [gate, up], quantised if `rounded`."""
    return (swiglu_triton if dispatch.runs_triton(both) else swiglu_torch)(both, limit, rounded=rounded)


def swiglu_torch(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    gate, up = both.float().chunk(2, 1)
    middle = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return quantise_torch(middle)._replace(dtype=both.dtype) if rounded else Rows.unrounded(middle.to(both.dtype))


def swiglu_triton(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    return _launch(both, 1, both.shape[1] // 2, limit=float(limit), rounded=rounded)


def _launch(
    x: Tensor, groups: int, width: int, *, limit: float | None, rounded: bool, count: Tensor | None = None
) -> Rows:
    x = Rows.unrounded(x).values
    values = x.new_empty(len(x), groups * width, dtype=torch.float8_e4m3fn if rounded else x.dtype)
    scales = x.new_empty(len(x), groups, dtype=torch.float32) if rounded else None
    block, early = next_power_of_2(width), overlap.supported(x.device)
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
def _rows_kernel(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    source_stride: tl.tensor,
    swiglu_limit: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = token * tl.num_programs(1) + group
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source += token * source_stride + group * WIDTH + columns
    await_inputs(OVERLAP)
    if count is not None:  # noqa: SIM102, as only this test is decided at compile time
        if token >= tl.load(count):
            return
    x = tl.load(source, inside, 0).to(tl.float32)
    if swiglu_limit is not None:
        x = clamped_swiglu(x, tl.load(source + WIDTH, inside, 0).to(tl.float32), swiglu_limit)
    if scales is not None:
        least = tl.maximum(tl.max(tl.abs(x)), LEAST_PEAK) * (1 / E4M3_MAX)
        exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        tl.store(scales + row, exponent.to(tl.float32, bitcast=True))
        x = to_e4m3(x * (0x7F000000 - exponent).to(tl.float32, bitcast=True))
    tl.store(values + row * WIDTH + columns, x, inside)
