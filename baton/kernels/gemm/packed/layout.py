"""How codes and scales lie in memory, and the two directions between that and values.

A row is cut into steps of 16 words of codes. A thread loads four consecutive words, which hold exactly the weights that
it gives the tensor core. Two neighbouring weights lie alike in the halves of a word, so each instruction works on both.
Masks and shifts turn a code into a bfloat16, with no conversion. It is the code's value times a tiny power of two.

A row's largest scale is taken out, to be applied after the sum. The others are stored relative to it and times 2^126,
which undoes most of that power. A scale is a word: a float32, with the zero point in its lowest four bits. Or it is a
byte: five bits of exponent and three of mantissa, which hold the scales of MXFP4 and NVFP4.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.sizes import cdiv, next_power_of_2

Code = Literal["int4", "uint4", "e2m1", "e4m3"]  # the zero point of int4 is 8; uint4 has one for each group
WORDS = tl.constexpr(16)
LEAST_GROUP = 16  # of weights that share a scale
_LIFT = 2.0**126
LIFT_BITS = tl.constexpr(0x7E800000)  # of that float32
# A code as a bfloat16, times the lift, over the code's value.
_WIDENED = {"int4": 2.0**-7, "uint4": 2.0**-7, "e2m1": 1.0, "e4m3": 2.0**6}
BYTE_SCALE_TOP = tl.constexpr(0x700)  # the bits of a float32 above those that a scale byte keeps
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NIBBLES = [range(first, first + 4) for first in range(0, 16, 4)]
# For each of a word's pairs of weights: the place of each bit of the first one's code, from the lowest. The second's
# lie alike in the other half. These are the places from which `widening.py` needs the fewest instructions.
_BIT_PLACES: dict[Code, Sequence[Sequence[int]]] = {
    "int4": _NIBBLES,
    "uint4": _NIBBLES,
    "e2m1": [[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [29, 30, 26, 27]],
    "e4m3": [[4, 5, 6, 7, 8, 9, 10, 15], [0, 1, 2, 3, 12, 13, 14, 11]],
}


class Quantized(NamedTuple):
    """A matrix whose weights are (a code's value - its zero point) * its scale * its row's factor."""

    codes: Tensor  # uint8 [N, K]
    scales: Tensor  # float32 [N, groups]; the last group may be partial
    zeros: Tensor  # uint8 [N, groups]; 0 if the codes are floats
    factors: Tensor  # float32 [N]

    @property
    def group(self) -> int:
        """Weights of a row that share a scale: a power of two from LEAST_GROUP on, or 0 for the whole row."""
        groups = self.scales.shape[1]
        return next_power_of_2(cdiv(self.codes.shape[1], groups)) if groups > 1 else 0


class Encoding(NamedTuple):
    code: Code
    group: int  # as in `Quantized`
    byte_scales: bool = False  # for e2m1 in groups of 16 or 32, if no scale has more than three bits of mantissa

    @property
    def step(self) -> int:
        return WORDS.value * 2 * len(_BIT_PLACES[self.code])

    @property
    def step_group(self) -> int:
        """A group that is longer than a step has its scale repeated."""
        return min(self.group or self.step, self.step)

    @property
    def scale_words(self) -> int:
        """Of a row, in each step."""
        if not self.group and self.code == "e4m3":
            return 0
        return self.step // self.step_group // (4 if self.byte_scales else 1)


def dequantize(matrix: Quantized, code: Code) -> Tensor:
    """Float32 [N, K]."""
    codes, depth = matrix.codes, matrix.codes.shape[1]
    if code == "e2m1":
        values = torch.tensor(_E2M1, device=codes.device)[(codes & 7).int()] * (1 - (codes >> 3) * 2.0)
    else:
        values = (codes.view(torch.float8_e4m3fn) if code == "e4m3" else codes).float()
    scales, zeros = (each.repeat_interleave(matrix.group or depth, 1)[:, :depth] for each in matrix[1:3])
    return (values - zeros) * scales * matrix.factors[:, None]


def pack(matrix: Quantized, encoding: Encoding, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Int32 codes [steps, N, 16], int32 scales [steps, words, N] and float32 factors [N], for rows of `dtype`."""
    (rows, depth), step, places = matrix.codes.shape, encoding.step, _BIT_PLACES[encoding.code]
    codes = pad(matrix.codes, (0, -depth % step)).view(rows, -1, 4, len(places), 4, 2)  # word, pair, thread, half
    spread, pairs = _spread_codes(encoding.code, codes.device), range(len(places))
    words = _union(spread[pair, half][codes[:, :, :, pair, :, half].int()] for pair in pairs for half in (0, 1))
    words = words.permute(1, 0, 3, 2).reshape(-1, rows, WORDS.value)

    taken, scales = matrix.scales, torch.ones_like(matrix.scales)  # so a row's only scale is never rounded
    if encoding.group:
        exponents = matrix.scales.view(torch.int32) & 0x7F800000
        taken = exponents.amax(1, keepdim=True).clamp(min=1 << 23).view(torch.float32)
        scales = matrix.scales / taken
    scales *= _LIFT
    groups = torch.arange(0, len(words) * step, encoding.step_group, device=codes.device).clamp(max=depth - 1)
    groups //= encoding.group or depth
    if encoding.byte_scales:  # a scale below 2^-29 of its row's largest is raised to that
        stored = ((scales.view(torch.int32) >> 20) - BYTE_SCALE_TOP.value).clamp(min=0).to(torch.uint8)
        stored = stored[:, groups].flatten().view(torch.int32)
    else:
        rounded = scales.to(dtype).float() if dtype == torch.bfloat16 else scales
        stored = ((rounded.view(torch.int32) + 8) & ~15 | matrix.zeros)[:, groups]
    stored = stored.view(rows, len(words), -1)[:, :, : encoding.scale_words]
    return words, stored.permute(1, 2, 0), matrix.factors * taken[:, 0] / _WIDENED[encoding.code]


def unpack(words: Tensor, stored: Tensor, factors: Tensor, encoding: Encoding, depth: int) -> Quantized:
    """Undoes `pack`. A group is at most a step long."""
    by_thread, halves = words.unflatten(2, (4, 4, 1)).permute(1, 0, 3, 2, 4), words.new_tensor([0, 16])
    pairs = [
        _union((by_thread >> (at ^ halves) & 1) << bit for bit, at in enumerate(places))
        for places in _BIT_PLACES[encoding.code]
    ]
    codes = torch.stack(pairs, 3).flatten(1)[:, :depth].to(torch.uint8)
    stored = stored.permute(2, 0, 1).flatten(1)
    if encoding.byte_scales:
        stored = (stored.flatten().view(torch.uint8).view(len(codes), -1).int() + BYTE_SCALE_TOP.value) << 20
    elif not encoding.scale_words:
        stored = stored.new_full((len(codes), len(words)), LIFT_BITS.value)
    stored = stored[:, : cdiv(depth, encoding.step_group)]
    scales = (stored & ~15).view(torch.float32) / _LIFT
    return Quantized(codes, scales, (stored & 15).byte(), factors * _WIDENED[encoding.code])


def _union(bits: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.bitwise_or, bits)


@functools.cache
def _spread_codes(code: Code, device: torch.device) -> Tensor:
    """Int32 [pairs in a word, 2, codes]: each code with its bits in their places."""
    places = torch.tensor(_BIT_PLACES[code])[:, None, None] ^ torch.tensor([0, 16])[:, None, None]
    bits = torch.arange(1 << places.shape[3])[:, None] >> torch.arange(places.shape[3]) & 1
    return (bits << places).sum(3).to(device, torch.int32)
