"""A stack of FP4 matrices, laid out so that a Hopper thread widens its own part of a tile to E4M3 in registers.

A row is cut into steps of 128 weights, each 64 bytes of codes and one word of four scale bytes. Steps are outermost, so
that any run of rows is contiguous. A 32-bit word of codes holds weights 4c to 4c + 3 and 16 + 4c to 16 + 4c + 3 of a
block, for c below 4, which is what one thread gives the tensor core. Nibble i has the magnitude of the word's weight i.
Byte j has the sign of weight j in bit 7, and that of weight 4 + j in bit 3.

NVFP4 has an E4M3 scale for each 16 weights. Its products with the codes do not fit E4M3, so it is never folded, and a
step has eight scale bytes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.gemm.block_scales import SCALE_BLOCK, power_of_two, powers_of_two, without_empty_blocks
from baton.kernels.sizes import cdiv

STEP = tl.constexpr(128)
# E2M1 times 2^-5 to 2^6 is normal in E4M3, so folding is exact up to this span.
MAX_FOLDED_SPAN = 11
_LEAST_SHIFT = tl.constexpr(-5)
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NVFP4_BLOCK = 16


class _NotMxfp4(Exception):
    pass


@dataclass(frozen=True)
class Fp4Stack:
    codes: Tensor  # uint8 [E, steps, N, 64]
    scales: Tensor  # uint8 [E, steps, N, 4]: E8M0, or once folded, shifts counted from the least. NVFP4: [..., 8], E4M3
    row_scales: Tensor | None  # float32 [E, N], if folded or NVFP4
    depth: int

    @classmethod
    def pack(cls, count: int, read: Callable[[int], tuple[Tensor, Tensor]], *, fold: bool) -> Fp4Stack:
        """`read(e)` gives a matrix as checkpoints store it: code pairs [N, K / 2] and E8M0 bytes [N, K / 32].

        Scales that span too wide a range are left unfolded.
        """
        codes, exponents, depth = _lay_out(count, read, SCALE_BLOCK)
        largest = exponents.amax((1, 3), keepdim=True)
        if not fold or (largest - exponents.amin((1, 3), keepdim=True)).max() > MAX_FOLDED_SPAN:
            return cls(codes, exponents, None, depth)
        row_scales = powers_of_two(largest[:, 0, :, 0]) * 2.0 ** -(MAX_FOLDED_SPAN + _LEAST_SHIFT.value)
        return cls(codes, exponents.sub_(largest).add_(MAX_FOLDED_SPAN), row_scales, depth)

    @classmethod
    def pack_nvfp4(cls, count: int, read: Callable[[int], tuple[Tensor, Tensor, Tensor]], *, fold: bool) -> Fp4Stack:
        """`read(e)` gives code pairs [N, K / 2], E4M3 bytes [N, K / 16] and float32 factors [N].

        A stack that was converted from MXFP4 without loss is packed as what it was.
        """
        with contextlib.suppress(_NotMxfp4):
            return cls.pack(count, lambda index: _as_mxfp4(*read(index)), fold=fold)
        factors = []

        def read_blocks(index: int) -> tuple[Tensor, Tensor]:
            pairs, scales, row_factors = read(index)
            factors.append(row_factors)
            return pairs, scales

        codes, scales, depth = _lay_out(count, read_blocks, NVFP4_BLOCK)
        return cls(codes, scales, torch.stack(factors), depth)

    @property
    def nvfp4(self) -> bool:
        return self.scales.shape[3] == STEP.value // NVFP4_BLOCK

    @property
    def folded(self) -> bool:
        """A folded stack takes quantised rows, and any other takes unrounded ones."""
        return self.row_scales is not None and not self.nvfp4

    @property
    def rows(self) -> int:
        return self.codes.shape[2]

    def dequantised(self, index: int) -> Tensor:
        """float32 [N, K]. Cached on a CPU, where every step needs it."""
        return self._dequantise(index) if self.codes.is_cuda else self._all_dequantised[index]

    @functools.cached_property
    def _all_dequantised(self) -> list[Tensor]:
        return [self._dequantise(index) for index in range(len(self.codes))]

    def _dequantise(self, index: int) -> Tensor:
        words = self.codes[index].transpose(0, 1).reshape(self.rows, -1, 1, 16).view(torch.int32)[..., None]
        position = torch.arange(8, device=words.device, dtype=torch.int32).view(2, 1, 4)
        magnitudes = torch.tensor(_MAGNITUDES, device=words.device)[(words >> 4 * position) & 7]
        signs = 1 - 2 * ((words >> (position % 4 * 8 + 7 - position // 4 * 4)) & 1)
        stored = self.scales[index].transpose(0, 1).reshape(self.rows, -1, 1)
        if self.nvfp4:
            scales = stored.view(torch.float8_e4m3fn).float()
        else:
            scales = powers_of_two(stored + 127 + _LEAST_SHIFT.value if self.folded else stored)
        if self.row_scales is not None:
            scales = scales * self.row_scales[index, :, None, None]
        return ((magnitudes * signs).reshape(*scales.shape[:2], -1) * scales).flatten(1)[:, : self.depth]


def _lay_out(count: int, read: Callable[[int], tuple[Tensor, Tensor]], block: int) -> tuple[Tensor, Tensor, int]:
    """The codes, scales and depth of matrices that have one scale byte for each `block` weights."""
    step_scales = STEP.value // block
    for index in range(count):
        pairs, stored = read(index)
        rows, depth = len(pairs), 2 * pairs.shape[1]
        if index == 0:
            steps = cdiv(depth, STEP.value)
            codes, scales = pairs.new_empty(count, steps, rows, 64), pairs.new_empty(count, steps, rows, step_scales)
        pairs = functional.pad(pairs, (0, steps * 64 - depth // 2))
        stored = functional.pad(stored, (0, steps * step_scales - depth // block))
        stored = without_empty_blocks(stored, _empty_blocks(pairs, block))
        codes[index] = _interleave(pairs.view(rows, -1, 16)).view(rows, steps, 64).transpose(0, 1)
        scales[index] = stored.view(rows, steps, step_scales).transpose(0, 1)
    return codes, scales, depth


def _empty_blocks(pairs: Tensor, block: int) -> Tensor:
    return (pairs & 0x77).unflatten(1, (-1, block // 2)).amax(2) == 0


def _as_mxfp4(pairs: Tensor, scales: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Converts NVFP4 to MXFP4, which is exact if both halves of every 32 weights have one power of two as their scale.

    Zeros may have any.
    """
    empty = _empty_blocks(pairs, NVFP4_BLOCK).unflatten(1, (-1, 2))
    bits = (scales.view(torch.float8_e4m3fn).float() * factors[:, None]).view(torch.int32).view(empty.shape)
    common = bits.masked_fill(empty, 0).amax(2, keepdim=True)
    if not (empty | ((bits == common) & (bits > 0) & (bits & 0x7FFFFF == 0))).all():
        raise _NotMxfp4
    return pairs, (common[:, :, 0] >> 23).to(torch.uint8)


def _interleave(blocks: Tensor) -> Tensor:
    """[..., 16] bytes of consecutive codes, in the kernel's order."""
    halves = blocks.unflatten(-1, (2, 4, 2))
    magnitudes = halves.transpose(-3, -2).flatten(-2) & 0x77
    signs = torch.stack([(halves & 8) << 4, halves & 0x80], -1).flatten(-2)
    return (magnitudes | signs[..., 0, :, :] | (signs[..., 1, :, :] >> 4)).flatten(-2)


@triton.jit
def _block_bytes(words: tl.tensor) -> tl.tensor:
    # With an arange in place of the joins, the compiler would send the widened weights through shared memory.
    return (tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 0xFF).reshape(words.shape[0], 4)


@triton.jit
def _load_unscaled(codes: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """One step of the given rows, as float32 [rows, 4, 32]."""
    count: tl.constexpr = rows.shape[0]
    # Each word is loaded once and then repeated, since a pipelined loop keeps whatever it loads in shared memory.
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + rows[:, None] * 16 + tl.arange(0, 16)[None, :])
    words = words.reshape(count, 4, 1, 4, 1).broadcast_to(count, 4, 2, 4, 4).reshape(count, STEP)
    column = tl.arange(0, STEP)[None, :]
    lane, half = column % 4, column % 32 // 16
    code = (words >> (4 * lane + 16 * half)) & 7
    magnitude = tl.where(code < 2, code * (126 << 23), (code + 252) << 22)
    sign = (words >> (8 * lane + 7 - 4 * half)) << 31
    return (magnitude | sign).to(tl.float32, bitcast=True).reshape(count, 4, 32)


@triton.jit
def load_float32(codes: tl.tensor, exponents: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """[rows, 128] of an unfolded stack. The pointers are to the step's first row, the exponents' as int32."""
    scales = power_of_two(_block_bytes(tl.load(exponents + rows)))
    return (_load_unscaled(codes, rows) * scales[:, :, None]).reshape(rows.shape[0], STEP)


@triton.jit
def load_nvfp4(codes: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Like `load_float32` for an NVFP4 stack. Row scales are not applied."""
    count: tl.constexpr = rows.shape[0]
    stored = tl.load(scales.to(tl.pointer_type(tl.uint8)) + rows[:, None] * 8 + tl.arange(0, 8)[None, :])
    factors = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return (_load_unscaled(codes, rows).reshape(count, 8, 16) * factors[:, :, None]).reshape(count, STEP)


# `prmt` looks four magnitudes up at once in a table of eight bytes: E2M1's values in E4M3, with the shift added to
# every exponent but zero's.
_WIDEN = tl.constexpr("""{
.reg .b32 low, high, picks, first, second, moved;
mad.lo.u32 low, $3, 0x08080800, 0x14100800;
mad.lo.u32 high, $3, 0x08080808, 0x24201C18;
and.b32 picks, $2, 0x77777777;
prmt.b32 first, low, high, picks;
shr.u32 picks, picks, 16;
prmt.b32 second, low, high, picks;
shl.b32 moved, $2, 4;
lop3.b32 first, first, $2, 0x80808080, 0xF8;
lop3.b32 $1, second, moved, 0x80808080, 0xF8;
mov.b32 $0, first;
}""")


@triton.jit
def widen(packed: tl.tensor, shifts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The E4M3 bytes of each block's first and second halves. A thread must hold whole words of `packed`."""
    return tl.inline_asm_elementwise(_WIDEN, "=r,=r,r,r,r,r,r", [packed, shifts], (tl.int8, tl.int8), True, pack=4)


@triton.jit
def load_e4m3(codes: tl.tensor, exponents: tl.tensor, rows: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """Like `load_float32` for a folded stack, as E4M3. Row scales are not applied."""
    count: tl.constexpr = rows.shape[0]
    shifts = _block_bytes(tl.load(exponents + rows))[:, :, None]
    if HOPPER:
        packed = tl.load(codes + rows[:, None] * 64 + tl.arange(0, 64)[None, :])
        # Triton 3.6 leaves the last step's products in flight here, and then overwrites the registers they read.
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
        first, second = widen(packed, shifts.broadcast_to(count, 4, 16).reshape(count, 64))
        values = tl.join(first, second).reshape(count, 4, 16, 2).permute(0, 1, 3, 2).reshape(count, STEP)
        values = values.to(tl.float8e4nv, bitcast=True)
    else:
        bits = (_load_unscaled(codes, rows) * power_of_two(shifts + 127 + _LEAST_SHIFT)).to(tl.int32, bitcast=True)
        values = ((bits >> 24) & 0x80) | tl.maximum(((bits >> 20) & 0x7FF) - (120 << 3), 0)
        values = values.to(tl.uint8).to(tl.float8e4nv, bitcast=True).reshape(count, STEP)
    return values
