"""Normalises, rotates, quantises and caches one row for each token, or for each finished group of tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.rms_norm import rms_norm_torch
from baton.kernels.row_codecs import encode_rows
from baton.kernels.row_formats import Rows
from baton.kernels.tail_rotation import rotate_tail, rotate_tail_torch


def store_rows(
    x: Tensor, gain: Tensor | None, eps: float, rotary: Tensor, positions: Tensor, slots: Tensor, ratio: int, rows: Rows
) -> None:
    """Write x [T, width], whose rows may be strided, to `slots // ratio`. Without a gain there is no norm.

    Only a token that ends a group of `ratio` writes, and its row is turned to the group's first position.
    """
    store = store_rows_triton if dispatch.runs_triton(x) else store_rows_torch
    store(x, gain, eps, rotary, positions, slots, ratio, rows)


def store_rows_torch(
    x: Tensor, gain: Tensor | None, eps: float, rotary: Tensor, positions: Tensor, slots: Tensor, ratio: int, rows: Rows
) -> None:
    if ratio > 1:
        ends = (positions + 1) % ratio == 0
        x, positions, slots = x[ends], positions[ends] + 1 - ratio, slots[ends] // ratio
    if gain is not None:
        x = rms_norm_torch(x.to(torch.float32), gain, eps)
    rows.write(slots, rotate_tail_torch(x[:, None], rotary, positions)[:, 0])


def store_rows_triton(
    x: Tensor, gain: Tensor | None, eps: float, rotary: Tensor, positions: Tensor, slots: Tensor, ratio: int, rows: Rows
) -> None:
    tokens, width = x.shape
    _store_rows_kernel[(tokens,)](
        *(x, x.stride(0), gain, eps, rotary, positions, slots, rows.values, rows.scales),
        *(width, rotary.shape[1], ratio, rows.codec),
        num_warps=max(1, width // 256),
        enable_fp_fusion=False,  # a fused multiply-add would now and then round to another code than the twin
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
    RATIO: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)[None, :]
    position = tl.load(positions + token)
    slot = (tl.load(slots + token) // RATIO).to(tl.int64)
    row = tl.load(x + token * x_stride + columns).to(tl.float32)
    if (position + 1) % RATIO == 0:
        if gain is not None:
            row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(gain + columns).to(tl.float32)
        row = rotate_tail(row, rotary, position + 1 - RATIO, ROTATED, False)
        if scales is None:
            tl.store(values + slot * WIDTH + columns, row)
        else:
            BYTES: tl.constexpr = WIDTH * CODEC[0] // 8
            BLOCKS: tl.constexpr = WIDTH // CODEC[1]
            codes, scale_bytes = encode_rows(row, CODEC)
            if CODEC[0] == 4:
                even, odd = tl.split(tl.reshape(codes, (BYTES, 2)))
                codes = even | odd << 4
            tl.store(values + slot * BYTES + tl.arange(0, BYTES), tl.reshape(codes, (BYTES,)).to(tl.uint8))
            tl.store(scales + slot * BLOCKS + tl.arange(0, BLOCKS)[None, :], scale_bytes.to(tl.uint8))
