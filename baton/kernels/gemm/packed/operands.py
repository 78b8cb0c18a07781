"""The types and constants that the reference and the kernels share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from baton.kernels.gemm.packed.layout import Code, Encoding, Quantized, dequantize, pack, unpack
from baton.kernels.gemm.paired_rows import pair_rows
from baton.kernels.moe.swiglu import Swiglu

LEAST_CHANNELS = 64  # of a tile: Hopper's tensor cores take 64 rows on the left
FEW_TILES = 200  # so many leave a GPU partly idle, unless K is split
_SPLITS, _LEAST_SPLIT_STEPS = 4, 2


@dataclass(frozen=True)
class PackedStack:
    codes: Tensor  # these three are `pack`'s results, with a leading axis of matrices
    scales: Tensor
    factors: Tensor
    encoding: Encoding
    depth: int
    arrivals: Tensor  # int32, for each tile: how many splits of K have ended. Zero between launches
    bias: Tensor | None = None  # float32 [E, N]
    activation: Swiglu | None = None  # if set, rows are gates and ups in the order of `pair_rows`

    @classmethod
    def pack(
        cls,
        count: int,
        read: Callable[[int], Quantized],
        code: Code,
        dtype: torch.dtype,
        *,
        byte_scales: bool = False,
        bias: Tensor | None = None,
    ) -> Self:
        """Packs the matrices one by one, so that the device never holds a layer unpacked."""
        for index in range(count):
            matrix = read(index)
            encoding = Encoding(code, matrix.group, byte_scales and matrix.group > 0)
            parts = pack(matrix, encoding, dtype)
            if index == 0:
                codes, scales, factors = (part.new_empty(count, *part.shape) for part in parts)
            codes[index], scales[index], factors[index] = parts
        return cls(codes, scales, factors, encoding, matrix.codes.shape[1], codes.new_zeros(FEW_TILES), bias)

    @property
    def rows(self) -> int:
        return self.factors.shape[1]

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.activation else self.rows

    @property
    def splits(self) -> int:
        """Of K, for a stack of one. They depend on its shape alone, so a row's bits do not depend on its step."""
        is_narrow = self.rows <= FEW_TILES * LEAST_CHANNELS
        return _SPLITS if is_narrow and self.codes.shape[1] >= _SPLITS * _LEAST_SPLIT_STEPS else 1

    def gated(self, activation: Swiglu) -> Self:
        """For gate rows followed by up rows: the stack whose product is their SwiGLU."""
        order = pair_rows(*torch.arange(self.rows, device=self.codes.device).chunk(2))
        codes, scales, bias = self.codes[:, :, order], self.scales[..., order], self.bias
        bias = None if bias is None else bias[:, order]
        return replace(
            self, codes=codes, scales=scales, factors=self.factors[:, order], bias=bias, activation=activation
        )

    def dequantised(self, index: int) -> Tensor:
        """Float32 [N, K]."""
        matrix = unpack(self.codes[index], self.scales[index], self.factors[index], self.encoding, self.depth)
        return dequantize(matrix, self.encoding.code)


class PackedExperts(NamedTuple):
    up: PackedStack  # gated
    down: PackedStack


class Routes(NamedTuple):
    """Which rows meet which matrix. With `tiles` and no `order`, each pair is a tile, and `tiles` has its expert."""

    order: Tensor | None = None
    tiles: Tensor | None = None
    tile_pairs: int = 0
    visits: int = 1  # pairs for each row of the input
    weights: Tensor | None = None  # of the pairs
