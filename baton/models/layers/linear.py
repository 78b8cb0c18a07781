"""Products with FP8 matrices."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.distributed.shards import matrix_shard
from baton.errors import CheckpointError
from baton.kernels.gemm.activations import Rows, quantise
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.gemm.fp8 import Fp8Matrix, fp8_linear
from baton.models.base import ModelSource

logger = logging.getLogger(__name__)

RANDOM_STD = 64  # of stand-in E4M3 values, which overflow past 448


@dataclass(frozen=True)
class Fp8Linear:
    matrix: Fp8Matrix

    @classmethod
    def load(
        cls,
        source: ModelSource,
        parts: dict[str, int],
        in_features: int,
        groups: int = 1,
        tile: int = SCALE_BLOCK,
        *,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Fp8Linear:
        """`parts` maps checkpoint prefixes to output widths. They are joined, so that one product serves them all.

        With `rows` or `columns`, only those of each part are held. `groups` counts the groups that are.
        """
        read, values, exponents, columns = source.weights.read, [], [], columns or range(in_features)
        for name, width in parts.items():
            scale_blocks(name, in_features)
            own, tiles = rows or range(width), (-(-width // tile), -(-in_features // tile))
            shard = matrix_shard(own, columns)
            values.append(
                read(f"{name}.weight", (width, in_features), torch.float8_e4m3fn, std=RANDOM_STD, shard=shard)
            )
            shard = matrix_shard(own, columns, tile, tile)
            scales = read(f"{name}.scale", tiles, torch.float8_e8m0fnu, mean=random_scale(in_features), shard=shard)
            exponents.append(spread_scales(scales.view(torch.uint8), 0, own, tile, 1))
        by_block = spread_scales(torch.cat(exponents), 1, columns, tile, SCALE_BLOCK)
        return cls.pack(source, ", ".join(parts), torch.cat(values), by_block, groups)

    @classmethod
    def pack(cls, source: ModelSource, name: str, values: Tensor, exponents: Tensor, groups: int) -> Fp8Linear:
        """From E4M3 [N, K] and an E8M0 byte for each 32 weights of a row."""
        fold = source.dtype != torch.float32
        matrix = Fp8Matrix.pack(values, exponents.contiguous(), groups, fold=fold)
        if fold and not matrix.folded:
            warn_unfolded(name)
        return cls(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        """[T, groups * in_features] -> [T, sum of widths]. Output slice g is made from input slice g."""
        return fp8_linear(quantise(x, self.matrix.groups) if self.matrix.folded else Rows.unrounded(x), self.matrix)


def spread_scales(scales: Tensor, axis: int, run: range, tile: int, step: int) -> Tensor:
    """From the scales of the tiles that cover `run`, one for each `step` weights of it."""
    return scales.repeat_interleave(tile // step, axis).narrow(axis, run.start % tile // step, -(-len(run) // step))


def random_scale(in_features: int) -> float:
    """The power of two with which a stand-in matrix about keeps the size of its input."""
    return 2.0 ** round(math.log2(in_features**-0.5 / RANDOM_STD))


def scale_blocks(name: str, in_features: int) -> int:
    if in_features % SCALE_BLOCK:
        raise CheckpointError(f"tensor {name}.weight has {in_features} columns, not a multiple of {SCALE_BLOCK}")
    return in_features // SCALE_BLOCK


def warn_unfolded(name: str) -> None:
    logger.warning("%s: scales span too wide a range for FP8 arithmetic; using the exact kernel, which is slower", name)
