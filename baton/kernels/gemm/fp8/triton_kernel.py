"""The Triton kernels and their launches."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import dependent_launch, hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm import hopper
from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.block_scales import power_of_two
from baton.kernels.gemm.fp8.operands import Fp8Matrix
from baton.kernels.sizes import cdiv, next_power_of_2


class _Tiling(NamedTuple):
    tokens: int
    channels: int
    depth: int
    warps: int
    stages: int
    persistent: bool = False
    swap: bool = False


_ONE_WAVE = (
    _Tiling(16, 64, 256, 4, 6, swap=True),
    _Tiling(32, 64, 256, 4, 6, swap=True),
    _Tiling(64, 64, 256, 4, 6, swap=True),
    _Tiling(64, 128, 128, 8, 8, swap=True),
)
_SQUARE = _Tiling(128, 128, 128, 4, 5, persistent=True)
_WIDE = _Tiling(128, 256, 128, 8, 4, persistent=True)


def _tiling(tokens: int, matrix: Fp8Matrix) -> _Tiling:
    """Depends on the token count only through the next power of two, so warming those up compiles every variant."""
    if not matrix.folded:
        return _Tiling(32, 64, 32, 4, 2)
    return _fitted_tiling(next_power_of_2(tokens), *matrix.values.shape, matrix.groups, matrix.values.device)


@functools.cache
def _fitted_tiling(tokens: int, outputs: int, depth: int, groups: int, device: torch.device) -> _Tiling:
    tile = _folded_tiling(tokens, outputs, depth, groups, hardware.multiprocessors(device))
    if tile.persistent and hardware.capability(device) == (8, 9):  # it has no bulk copies
        tile = _Tiling(128, 128, 128, 8, 3)
    return tile._replace(
        stages=hardware.stages_that_fit(device, tile.stages, (tile.tokens + tile.channels) * tile.depth)
    )


def _folded_tiling(tokens: int, outputs: int, depth: int, groups: int, room: int) -> _Tiling:
    def programs(tile: _Tiling) -> int:
        return cdiv(tokens, tile.tokens) * cdiv(outputs, tile.channels)

    # The smallest tiles that all run at once keep the most multiprocessors reading.
    for tile in _ONE_WAVE:
        if programs(tile) <= room:
            return tile
    if tokens <= 64 or outputs // groups % _WIDE.channels or depth % _WIDE.depth:
        return _Tiling(min(max(16, tokens), 64), 128, 128, 4, 4, swap=True)
    return _WIDE if programs(_WIDE) > 0.6 * room else _SQUARE


def fp8_linear_triton(x: Rows, matrix: Fp8Matrix) -> Tensor:
    if matrix.folded != (x.scales is not None):
        raise ValueError("rows must be quantised if the matrix is folded, and only then")
    tokens, (outputs, depth), groups = len(x.values), matrix.values.shape, matrix.groups
    out = x.values.new_empty(tokens, outputs, dtype=x.dtype)
    if not tokens:
        return out
    if x.scales is not None and hopper.takes(matrix.values) and hardware.runs_gluon(out.device):
        hopper.multiply(x.values.unflatten(1, (groups, depth)), matrix.values, out, scales=(x.scales, matrix.scales))
        return out
    tile, width, early = _tiling(tokens, matrix), outputs // groups, dependent_launch.supported(out.device)
    token_tiles, channel_tiles = cdiv(tokens, tile.tokens), cdiv(width, tile.channels)
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": early}
    if tile.persistent:
        programs = min(hardware.multiprocessors(out.device), token_tiles * channel_tiles * groups)
        _persistent_kernel[(programs,)](
            TensorDescriptor.from_tensor(x.values, [tile.tokens, tile.depth]), x.scales,
            TensorDescriptor.from_tensor(matrix.values, [tile.channels, tile.depth]), matrix.scales,
            TensorDescriptor.from_tensor(out, [tile.tokens, tile.channels // 2]), tokens,
            width, depth, groups, tile.tokens, tile.channels, tile.depth, early, **options,
        )  # fmt: skip
    else:
        _tile_kernel[token_tiles, channel_tiles, groups](
            x.values, x.scales, matrix.values, matrix.scales, out, tokens, x.values.stride(0),
            width, depth, groups, tile.tokens, tile.channels, tile.depth, tile.swap, early, **options,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _tile_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One tile of the output for each program. Takes any shape, folded or not."""
    group = tl.program_id(2)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    channels = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = group * WIDTH + (channels if WIDTH % BLOCK_N == 0 else channels % WIDTH)
    columns = tl.arange(0, BLOCK_K)
    present = tokens < token_count
    x += tokens[:, None] * x_stride + group * DEPTH + columns[None, :]
    weights += rows[:, None].to(tl.int64) * DEPTH + columns[None, :]
    if x_scales is not None:
        channel_scales = tl.load(weight_scales + rows)
    await_inputs(USE_PDL)
    if x_scales is not None:
        token_scales = tl.load(x_scales + tokens * GROUPS + group, present, 0)

    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32) if SWAP else tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        if DEPTH % BLOCK_K == 0:
            left, right = tl.load(x + start, present[:, None], 0.0), tl.load(weights + start)
        else:
            inside = columns[None, :] < DEPTH - start
            left, right = tl.load(x + start, present[:, None] & inside, 0.0), tl.load(weights + start, inside, 0.0)
        if x_scales is None:
            tl.static_assert(BLOCK_K == 32)
            scales = power_of_two(tl.load(weight_scales + rows * (DEPTH // 32) + start // 32))
            # TF32 holds 16-bit activations and E4M3 weights exactly.
            precision: tl.constexpr = "ieee" if left.dtype == tl.float32 else "tf32"
            total = tl.dot(left.to(tl.float32), (right.to(tl.float32) * scales[:, None]).T, total, precision)
        elif SWAP:
            total = tl.dot(right, left.T, total)
        else:
            total = tl.dot(left, right.T, total)
    if SWAP:
        total = total.T
    if x_scales is not None:
        total = total * token_scales[:, None] * channel_scales[None, :]
    out += (tokens[:, None] * GROUPS + group) * WIDTH + channels[None, :]
    tl.store(out, total, present[:, None] & (channels < WIDTH)[None, :])


@triton.jit
def _tile_origin(
    tile: tl.tensor, token_tiles: tl.tensor, OUTPUTS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Walks bands of 16 token tiles, so that programs running together share both operands in L2."""
    band_tiles: tl.constexpr = 16 * (OUTPUTS // BLOCK_N)
    first, within = tile // band_tiles * 16, tile % band_tiles
    height = tl.minimum(token_tiles - first, 16)
    return (first + within % height) * BLOCK_T, within // height * BLOCK_N


@triton.jit(do_not_specialize=["token_count"])
def _persistent_kernel(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weights: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    out: tl.tensor_descriptor,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For many tokens and a folded matrix: one program a multiprocessor, loading its next tile as it stores one."""
    outputs: tl.constexpr = GROUPS * WIDTH
    token_tiles = tl.cdiv(token_count, BLOCK_T)
    # A second counter keeps the stores independent of the loads, which run ahead of them.
    stored = tl.program_id(0) - tl.num_programs(0)
    await_inputs(USE_PDL)
    for tile in tl.range(tl.program_id(0), token_tiles * (outputs // BLOCK_N), tl.num_programs(0), flatten=True):
        token, channel = _tile_origin(tile, token_tiles, outputs, BLOCK_T, BLOCK_N)
        column = channel // WIDTH * DEPTH
        total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
        for start in range(0, DEPTH, BLOCK_K):
            total = tl.dot(x.load([token, column + start]), weights.load([channel, start]).T, total)

        stored += tl.num_programs(0)
        out_token, out_channel = _tile_origin(stored, token_tiles, outputs, BLOCK_T, BLOCK_N)
        tokens = tl.minimum(out_token + tl.arange(0, BLOCK_T), token_count - 1)
        token_scales = tl.load(x_scales + tokens * GROUPS + out_channel // WIDTH)[:, None]
        # Storing by halves leaves shared memory for one more stage.
        halves = total.reshape(BLOCK_T, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            first = out_channel + half * (BLOCK_N // 2)
            channel_scales = tl.load(weight_scales + first + tl.arange(0, BLOCK_N // 2))[None, :]
            out.store([out_token, first], (halves[half] * token_scales * channel_scales).to(out.dtype))
