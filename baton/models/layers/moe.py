"""A mixture of FP4 experts beside one shared FP8 expert."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from baton.models.base import ModelSource
from baton.models.layers.linear import Fp8Linear


def _read_fp4(source: ModelSource, name: str, rows: int, columns: int) -> Tensor:
    packed = source.weights.read(f"{name}.weight", (rows, columns // 2), torch.int8).view(torch.uint8)
    scales = source.weights.read(f"{name}.scale", (rows, columns // 32), torch.float8_e8m0fnu, mean=columns**-0.5 / 3)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.cat([magnitudes, -magnitudes])[codes] * scales.float().repeat_interleave(32, 1)


@dataclass(frozen=True)
class MoE:
    gate: Tensor
    bias: Tensor
    up: Tensor
    down: Tensor
    shared_up: Fp8Linear
    shared_down: Fp8Linear
    top_k: int
    scaling: float
    normalise: bool
    limit: float

    @classmethod
    def load(
        cls,
        source: ModelSource,
        prefix: str,
        *,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        scaling: float,
        normalise: bool,
        swiglu_limit: float,
    ) -> MoE:
        names = [f"{prefix}.experts.{expert}" for expert in range(experts)]
        shared = f"{prefix}.shared_experts"
        up = [torch.cat([_read_fp4(source, f"{n}.{w}", intermediate, hidden) for w in ("w1", "w3")]) for n in names]
        return cls(
            source.weights.read(f"{prefix}.gate.weight", (experts, hidden), torch.float32, std=hidden**-0.5),
            source.weights.read(f"{prefix}.gate.bias", (experts,), torch.float32),
            torch.stack(up),
            torch.stack([_read_fp4(source, f"{name}.w2", hidden, intermediate) for name in names]),
            Fp8Linear.load(source, {f"{shared}.w1": intermediate, f"{shared}.w3": intermediate}, hidden),
            Fp8Linear.load(source, {f"{shared}.w2": hidden}, intermediate),
            top_k,
            scaling,
            normalise,
            swiglu_limit,
        )

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32 [T, top_k], best first) and their float32 weights."""
        scores = functional.softplus(x.float() @ self.gate.T).sqrt()
        chosen = (scores + self.bias).topk(self.top_k).indices
        weights = scores.gather(1, chosen)
        if self.normalise and self.top_k > 1:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen.int(), weights * self.scaling

    def __call__(self, x: Tensor) -> Tensor:
        chosen, weights = self.route(x)
        out = self.shared_down(self._swiglu(self.shared_up(x))).float()
        for expert in chosen.unique().tolist():
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            middle = self._swiglu(x[tokens].float() @ self.up[expert].T) * weights[tokens, ranks, None]
            out[tokens] += middle @ self.down[expert].T
        return out.to(x.dtype)

    def _swiglu(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, 1)
        return functional.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)
