"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.sigmoid import sigmoid as logistic
from baton.kernels.sizes import cdiv, next_power_of_2

_TILE_CHANNELS = 1024


def gated_norm_triton(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, sigmoid: bool = False) -> Tensor:
    (tokens, heads, width), early = x.shape, dependent_launch.supported(x.device)
    out, lanes = empty_rows(x, tokens, heads * width), next_power_of_2(width)
    tile = cdiv(_TILE_CHANNELS, lanes)
    _gated_norm_kernel[(tokens * cdiv(heads, tile),)](
        x.contiguous(), gate, weight, out, eps, sigmoid, gate.stride(0), heads, width, lanes, tile, early,
        num_warps=2, launch_pdl=early,
    )  # fmt: skip
    return out


@triton.jit
def _gated_norm_kernel(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    SIGMOID: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (HEADS + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    heads, lanes = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, LANES)[None, :]
    if weight is not None:
        gain = tl.load(weight + lanes, lanes < WIDTH, 0).to(tl.float32)
    release_then_await(USE_PDL)
    columns, inside = heads * WIDTH + lanes, (heads < HEADS) & (lanes < WIDTH)
    values = tl.load(x + token * HEADS * WIDTH + columns, inside, 0).to(tl.float32)
    opening = tl.load(gate + token * GATE_STRIDE + columns, inside, 0).to(tl.float32)
    if weight is not None:
        values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * gain
    if not SIGMOID:
        values *= opening
    tl.store(out + token * HEADS * WIDTH + columns, values * logistic(opening), inside)
