"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.kv_cache.hadamard import hadamard
from baton.kernels.kv_cache.row_codecs import write_row
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.tail_rotation import rotate_lead, rotate_tail


def store_rows_triton(
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    rotary: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    ratio: int,
    rows: Rows,
    *,
    spacing: int = 1,
    lead: bool = False,
) -> None:
    tokens, width = x.shape
    _store_rows_kernel[(tokens,)](
        *(x, x.stride(0), gain, eps, rotary, positions, slots, rows.values, rows.scales),
        *(width, 0 if rotary is None else rotary.shape[1], lead, ratio, spacing, rows.codec),
        num_warps=max(1, width // 256),
        enable_fp_fusion=False,  # a fused multiply-add would now and then round to another code than the reference
        **dependent_launch.options(x.device),
    )


@triton.jit(do_not_specialize=["positions", "slots"])
def _store_rows_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    LEAD: tl.constexpr,
    RATIO: tl.constexpr,
    SPACING: tl.constexpr,
    CODEC: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)[None, :]
    if gain is not None:
        gains = tl.load(gain + columns).to(tl.float32)
    release_then_await(USE_PDL)
    position = tl.load(positions + token)
    slot = (tl.load(slots + token) // (RATIO // SPACING)).to(tl.int64)
    row = tl.load(x + token * x_stride + columns).to(tl.float32)
    if (position + 1) % RATIO == 0:
        if gain is not None:
            row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains
        if LEAD:
            row = rotate_lead(row, rotary, position + 1 - RATIO, ROTATED)
        elif rotary is not None:
            row = rotate_tail(row, rotary, position + 1 - RATIO, ROTATED, False)
        if CODEC[5]:
            row = hadamard(row)
        if scales is None:
            tl.store(values + slot * WIDTH + columns, row)
        else:
            write_row(values, scales, slot, row, CODEC)
