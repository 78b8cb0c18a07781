"""The formats of cached rows, with their plain torch quantisers. `row_codecs` has the Triton ones."""

from __future__ import annotations

import functools
from dataclasses import astuple, dataclass, replace

import torch
from torch import Tensor

E4M3_MAX = 448.0
E2M1_MAX = 6.0
E8M0_FLOOR_FP8 = 1e-4  # floors apply to a block's largest magnitude, not to its scale
E8M0_FLOOR_FP4 = 6 * 2.0**-126
E4M3_FLOOR_FP4 = 6 * 2.0**-9

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1)


@dataclass(frozen=True)
class RowFormat:
    """Values of `bits` bits (E4M3 or E2M1, the even channel in the low nibble), and one scale byte for each block."""

    bits: int
    block: int
    e8m0_scales: bool  # powers of two, or else E4M3
    float_scales: bool = False  # each power of two takes a float32 instead of a byte
    tail: int = 0  # this many last channels stay bfloat16, after the others' codes
    hadamard: bool = False  # rows, and the queries that meet them, go through that transform before they are rounded

    def value_bytes(self, width: int) -> int:
        return (width - self.tail) * self.bits // 8 + 2 * self.tail

    def scale_bytes(self, width: int) -> int:
        """With a tail, zeros pad the scales to whole words."""
        blocks = (width - self.tail) // self.block
        return -(-blocks // 4) * 4 if self.tail else blocks * (4 if self.float_scales else 1)


FP8_E8M0 = RowFormat(bits=8, block=32, e8m0_scales=True)
FP4_E4M3 = RowFormat(bits=4, block=16, e8m0_scales=False)
FP4_E8M0 = RowFormat(bits=4, block=32, e8m0_scales=True)
FP8_WITH_TAIL = RowFormat(bits=8, block=64, e8m0_scales=True, tail=64)
FP8_FLOAT = RowFormat(bits=8, block=128, e8m0_scales=True, float_scales=True)
FP8_HADAMARD = replace(FP8_FLOAT, hadamard=True)
FP4_HADAMARD = replace(FP4_E8M0, hadamard=True)


@dataclass(frozen=True)
class Rows:
    """Contiguous rows, addressed by slot. Without a format, `values` holds plain floats and there are no scales."""

    values: Tensor  # [slots, width] floats, or [slots, value_bytes]
    scales: Tensor | None = None  # [slots, scale_bytes]
    format: RowFormat | None = None

    @property
    def codec(self) -> tuple[int, ...]:
        """The format's fields as one constant argument for kernels: 0 bits means plain floats."""
        return _codec(self.format or RowFormat(0, 0, False))

    def read(self, slots: Tensor) -> Tensor:
        """Float32 rows [*slots.shape, width]; zeros where a slot is negative."""
        distinct, inverse = slots.unique(return_inverse=True)
        held = distinct.clamp(min=0)
        if self.format is None or self.scales is None:
            rows = self.values[held].float()
        else:
            rows = dequantise(self.values[held], self.scales[held], self.format)
        return torch.nn.functional.embedding(inverse, rows.masked_fill_(distinct[:, None] < 0, 0))

    def write(self, slots: Tensor, rows: Tensor) -> None:
        if self.format is None or self.scales is None:
            self.values[slots] = rows.to(self.values.dtype)
        else:
            self.values[slots], self.scales[slots] = quantise(rows, self.format)


@functools.cache
def _codec(row_format: RowFormat) -> tuple[int, ...]:
    return astuple(row_format)


def quantise(rows: Tensor, row_format: RowFormat) -> tuple[Tensor, Tensor]:
    """The value bytes and scale bytes of rows [..., width]."""
    width = rows.shape[-1]
    values, scales = _round_blocks(rows[..., : width - row_format.tail], row_format)
    if row_format.float_scales:
        zeros = torch.zeros_like(scales)  # a power of two's float32 is its exponent in bits 23 to 30
        scales = torch.stack([zeros, zeros, scales << 7, scales >> 1], -1).flatten(-2)
    if row_format.tail:
        values = torch.cat([values, rows[..., -row_format.tail :].bfloat16().contiguous().view(torch.uint8)], -1)
        scales = torch.nn.functional.pad(scales, (0, row_format.scale_bytes(width) - scales.shape[-1]))
    return values, scales


def dequantise(values: Tensor, scales: Tensor, row_format: RowFormat) -> Tensor:
    codes = values[..., : values.shape[-1] - 2 * row_format.tail]
    if row_format.bits == 8:
        numbers = codes.view(torch.float8_e4m3fn).float()
    else:
        numbers = torch.nn.functional.embedding(codes.int(), _E2M1_PAIRS.to(values.device)).flatten(-2)
    blocks = numbers.unflatten(-1, (-1, row_format.block))
    factors = scales.view(torch.float32) if row_format.float_scales else _scale_values(scales, row_format)
    rows = (blocks * factors[..., : blocks.shape[-2], None]).flatten(-2)
    if row_format.tail:
        rows = torch.cat([rows, values[..., codes.shape[-1] :].view(torch.bfloat16).float()], -1)
    return rows


def _round_blocks(rows: Tensor, row_format: RowFormat) -> tuple[Tensor, Tensor]:
    blocks = rows.float().unflatten(-1, (-1, row_format.block))
    peaks = blocks.abs().amax(-1)
    limit = E4M3_MAX if row_format.bits == 8 else E2M1_MAX
    if row_format.e8m0_scales:
        floor = E8M0_FLOOR_FP8 if row_format.bits == 8 else E8M0_FLOOR_FP4
        bits = (peaks.clamp(min=floor) * (1 / limit)).view(torch.int32)
        scales = ((bits + 0x7FFFFF) >> 23).to(torch.uint8)
    else:
        # CUDA would turn division by a Python number into a product with its rounded reciprocal.
        ratios = peaks.clamp(min=E4M3_FLOOR_FP4) / torch.full_like(peaks, limit)
        scales = ratios.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    scaled = (blocks / _scale_values(scales, row_format)[..., None]).clamp(-limit, limit).flatten(-2)
    if row_format.bits == 8:
        return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales
    codes = _e2m1_codes(scaled)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def _scale_values(scales: Tensor, row_format: RowFormat) -> Tensor:
    return scales.view(torch.float8_e8m0fnu if row_format.e8m0_scales else torch.float8_e4m3fn).float()


def _e2m1_codes(values: Tensor) -> Tensor:
    # Codes are 1/2 apart up to 2, 1 apart up to 4, then 2 apart. `round` sends ties to the even code.
    size = values.abs()
    codes = torch.minimum(torch.minimum((size * 2).round(), size.round() + 2), (size / 2).round() + 4)
    return codes.to(torch.uint8) | values.signbit().to(torch.uint8) << 3
