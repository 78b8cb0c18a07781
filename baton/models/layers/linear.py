"""Products with FP8 matrices."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.models.base import ModelSource


@dataclass(frozen=True)
class Fp8Linear:
    weight: Tensor  # [groups, out / groups, in]

    @classmethod
    def load(cls, source: ModelSource, parts: dict[str, int], in_features: int, groups: int = 1) -> Fp8Linear:
        matrices = []
        for name, width in parts.items():
            values = source.weights.read(f"{name}.weight", (width, in_features), torch.float8_e4m3fn, std=64)
            tiles = (-(-width // 32), in_features // 32)
            scales = source.weights.read(f"{name}.scale", tiles, torch.float8_e8m0fnu, mean=in_features**-0.5 / 64)
            matrices.append(values.float() * scales.float().repeat_interleave(32, 0)[:width].repeat_interleave(32, 1))
        return cls(torch.cat(matrices).unflatten(0, (groups, -1)))

    def __call__(self, x: Tensor) -> Tensor:
        grouped = x.float().unflatten(1, (len(self.weight), -1))
        return torch.einsum("tgk,gnk->tgn", grouped, self.weight).flatten(1).to(x.dtype)
