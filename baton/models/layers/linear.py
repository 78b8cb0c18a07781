"""Products with FP8 matrices."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.kernels.activations import Rows, quantise
from baton.kernels.block_scales import SCALE_BLOCK
from baton.kernels.fp8_linear import Fp8Matrix, fp8_linear
from baton.models.base import ModelSource

logger = logging.getLogger(__name__)

_RANDOM_STD = 64  # of stand-in E4M3 values, which overflow past 448


@dataclass(frozen=True)
class Fp8Linear:
    matrix: Fp8Matrix

    @classmethod
    def load(cls, source: ModelSource, parts: dict[str, int], in_features: int, groups: int = 1) -> Fp8Linear:
        """`parts` maps checkpoint prefixes to output widths. They are joined, so that one product serves them all."""
        values, exponents = [], []
        for name, width in parts.items():
            tiles = (-(-width // SCALE_BLOCK), scale_blocks(name, in_features))
            scale = in_features**-0.5 / _RANDOM_STD
            weight = source.weights.read(f"{name}.weight", (width, in_features), torch.float8_e4m3fn, std=_RANDOM_STD)
            scales = source.weights.read(f"{name}.scale", tiles, torch.float8_e8m0fnu, mean=scale)
            values.append(weight)
            exponents.append(scales.view(torch.uint8).repeat_interleave(SCALE_BLOCK, 0)[:width])
        fold = source.dtype != torch.float32
        matrix = Fp8Matrix.pack(torch.cat(values), torch.cat(exponents), groups, fold=fold)
        if fold and not matrix.folded:
            warn_unfolded(", ".join(parts))
        return cls(matrix)

    def __call__(self, x: Tensor) -> Tensor:
        """[T, groups * in_features] -> [T, sum of widths]. Output slice g is made from input slice g."""
        return fp8_linear(quantise(x, self.matrix.groups) if self.matrix.folded else Rows.unrounded(x), self.matrix)


def scale_blocks(name: str, in_features: int) -> int:
    if in_features % SCALE_BLOCK:
        raise CheckpointError(f"tensor {name}.weight has {in_features} columns, not a multiple of {SCALE_BLOCK}")
    return in_features // SCALE_BLOCK


def warn_unfolded(name: str) -> None:
    logger.warning("%s: scales span too wide a range for FP8 arithmetic; using the exact kernel, which is slower", name)
