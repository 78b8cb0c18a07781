"""x @ W.T for an E4M3 matrix with power-of-two scales."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels import dispatch, hardware, overlap
from baton.kernels.activations import Rows
from baton.kernels.block_scales import SCALE_BLOCK, power_of_two, powers_of_two, without_empty_blocks
from baton.kernels.overlap import await_inputs
from baton.kernels.sizes import cdiv, next_power_of_2

# Folding rounds only what falls below E4M3's normal range. At this span that is off by at most 2^-10 of its block's
# peak, which is 1/32 of the rounding that the peak itself carries.
MAX_FOLDED_SPAN = 7


@dataclass(frozen=True)
class Fp8Matrix:
    values: Tensor  # E4M3 [N, K]
    scales: Tensor  # folded: float32 [N]; otherwise E8M0 bytes [N, K / 32]
    groups: int  # output slice g is made from input slice g

    @classmethod
    def pack(cls, values: Tensor, exponents: Tensor, groups: int = 1, *, fold: bool) -> Fp8Matrix:
        """From E4M3 [N, K] and E8M0 bytes [N, K / 32]. Scales that span too wide a range are left unfolded."""
        if fold:
            blocks = values.unflatten(1, (-1, SCALE_BLOCK))
            live = without_empty_blocks(exponents, (blocks.view(torch.uint8) & 0x7F).amax(2) == 0)
            largest = live.amax(1, keepdim=True)
            if (largest - live).max() <= MAX_FOLDED_SPAN:
                shifted = blocks.half().mul_(powers_of_two(127 - (largest - live)).half()[:, :, None])
                return cls(shifted.flatten(1).to(values.dtype), powers_of_two(largest[:, 0]), groups)
        return cls(values, exponents, groups)

    @property
    def folded(self) -> bool:
        """A folded matrix takes quantised rows, and any other takes unrounded ones."""
        return self.scales.ndim == 1

    @functools.cached_property
    def dequantised(self) -> Tensor:
        scales = self.scales[:, None] if self.folded else powers_of_two(self.scales).repeat_interleave(SCALE_BLOCK, 1)
        return self.values.float() * scales


def fp8_linear(x: Rows, matrix: Fp8Matrix) -> Tensor:
    """[T, groups * K] -> [T, N]."""
    return fp8_linear_triton(x, matrix) if dispatch.runs_triton(x.values) else fp8_linear_torch(x, matrix)


def fp8_linear_torch(x: Rows, matrix: Fp8Matrix) -> Tensor:
    inputs = x.dequantised().unflatten(1, (matrix.groups, -1)).transpose(0, 1)
    weights = matrix.dequantised.unflatten(0, (matrix.groups, -1))
    return (inputs @ weights.mT).transpose(0, 1).flatten(1).to(x.dtype)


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
    room = hardware.multiprocessors(matrix.values.device)
    return _folded_tiling(next_power_of_2(tokens), *matrix.values.shape, matrix.groups, room)


@functools.cache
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
    tile, width, early = _tiling(tokens, matrix), outputs // groups, overlap.supported(out.device)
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
    OVERLAP: tl.constexpr,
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
    await_inputs(OVERLAP)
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
    OVERLAP: tl.constexpr,
) -> None:
    """For many tokens and a folded matrix: one program a multiprocessor, loading its next tile as it stores one."""
    outputs: tl.constexpr = GROUPS * WIDTH
    token_tiles = tl.cdiv(token_count, BLOCK_T)
    # A second counter keeps the stores independent of the loads, which run ahead of them.
    stored = tl.program_id(0) - tl.num_programs(0)
    await_inputs(OVERLAP)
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
