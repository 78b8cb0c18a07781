"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.activations import Input, Rows
from baton.kernels.gemm.activations.triton_kernel import round_row
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.sizes import next_power_of_2


def rms_norm_triton(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = empty_rows(x, *x.shape)
    _launch(x, None, weight, normed, None, eps)
    return normed


def rounded_rms_norm_triton(x: Tensor, weight: Tensor, eps: float) -> Input:
    normed, rounded = empty_rows(x, *x.shape), Rows.empty_like(x)
    _launch(x, None, weight, normed, None, eps, rounded)
    return Input(normed, rounded)


def add_rms_norm_triton(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = empty_rows(x, *residual.shape), x.new_empty(residual.shape)
    _launch(x, residual, weight, normed, total, eps)
    return normed, total


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    normed: Tensor,
    total: Tensor | None,
    eps: float,
    rounded: Rows | None = None,
) -> None:
    tokens, width = normed.shape
    if tokens == 0:
        return
    block, terms = next_power_of_2(width), (1, 0) if x.ndim == 2 else (x.shape[1], x.stride(1))
    residual_stride = 0 if residual is None else residual.stride(0)
    early = dependent_launch.supported(x.device)
    options = {"num_warps": min(8, max(1, block // 256)), "launch_pdl": early}
    _rms_norm_kernel[(tokens,)](
        x, x.stride(0), residual, residual_stride, weight, normed, total, eps, *terms, width, block, early,
        *(rounded[:2] if rounded else (None, None)), **options,
    )  # fmt: skip


@triton.jit
def _rms_norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    TERM_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    release_then_await(USE_PDL)
    x += token * x_stride + columns
    values = tl.load(x, inside, 0.0).to(tl.float32)
    if residual is not None:
        for term in tl.static_range(1, TERMS):
            values += tl.load(x + term * TERM_STRIDE, inside, 0.0).to(tl.float32)
        values = values.to(x.dtype.element_ty).to(tl.float32)
        values += tl.load(residual + token * residual_stride + columns, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + token * WIDTH + columns, rounded, inside)
        values = rounded.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    result = (values * inverse_rms * gain).to(normed.dtype.element_ty)
    tl.store(normed + token * WIDTH + columns, result, inside)
    if codes is not None:
        tl.store(codes + token * WIDTH + columns, round_row(result.to(tl.float32), scales + token), inside)
