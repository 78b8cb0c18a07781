"""A mixture of FP4 experts beside one shared FP8 expert."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.activations import Rows, quantise, swiglu
from baton.kernels.fp4_moe import Fp4Experts, fp4_moe, pair_rows
from baton.kernels.fp4_weights import Fp4Stack
from baton.kernels.fp8_linear import Fp8Matrix, fp8_linear
from baton.kernels.moe_routing import Gate, combine, route
from baton.models.base import ModelSource
from baton.models.layers.linear import Fp8Linear, scale_blocks, warn_unfolded

_RANDOM_FP4_RMS = 2.9  # of uniformly drawn codes


@dataclass(frozen=True)
class MoE:
    gate: Gate
    experts: Fp4Experts
    shared_up: Fp8Matrix
    shared_down: Fp8Matrix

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
        routes_images: bool = False,
    ) -> MoE:
        weight = source.weights.read(f"{prefix}.gate.weight", (experts, hidden), source.dtype, std=hidden**-0.5)
        bias = source.weights.read(f"{prefix}.gate.bias", (experts,), torch.float32)
        image_bias = source.weights.read(f"{prefix}.gate.bias_vl", (experts,), torch.float32) if routes_images else None
        shared = f"{prefix}.shared_experts"
        return cls(
            Gate(weight, bias, top_k, scaling, normalise, image_bias),
            load_experts(source, f"{prefix}.experts", experts, hidden, intermediate, swiglu_limit),
            Fp8Linear.load(source, {f"{shared}.w1": intermediate, f"{shared}.w3": intermediate}, hidden).matrix,
            Fp8Linear.load(source, {f"{shared}.w2": hidden}, intermediate).matrix,
        )

    def route(self, x: Tensor, in_image: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32 [T, top_k], best first) and their float32 weights."""
        return route(x, self.gate, in_image)

    def __call__(self, x: Tensor, in_image: Tensor | None = None) -> Tensor:
        """[T, D] -> [T, D]. Tokens marked in bool `in_image` [T] are routed with the image bias."""
        exact = Rows.unrounded(x)
        rounded = quantise(x) if self.experts.up.folded or self.shared_up.folded else exact
        # Routing is a chain of small kernels. On a stream of its own, the shared expert keeps memory busy meanwhile.
        side = _side_stream(x.device) if x.is_cuda else None
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
        with contextlib.nullcontext() if side is None else torch.cuda.stream(side):
            both = fp8_linear(rounded if self.shared_up.folded else exact, self.shared_up)
            middle = swiglu(both, self.experts.swiglu_limit, rounded=self.shared_down.folded)
            shared = fp8_linear(middle, self.shared_down)
        routed = fp4_moe(rounded if self.experts.up.folded else exact, *self.route(x, in_image), self.experts)
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)
        return combine(routed, shared)


def load_experts(
    source: ModelSource, prefix: str, count: int, hidden: int, intermediate: int, swiglu_limit: float
) -> Fp4Experts:
    """Reads `{prefix}.{expert}.w1`, `w2` and `w3`."""

    def read_up(expert: int) -> tuple[Tensor, Tensor]:
        gate, up = (_read_fp4(source, f"{prefix}.{expert}.{name}", intermediate, hidden) for name in ("w1", "w3"))
        return pair_rows(gate[0], up[0]), pair_rows(gate[1], up[1])

    def read_down(expert: int) -> tuple[Tensor, Tensor]:
        return _read_fp4(source, f"{prefix}.{expert}.w2", hidden, intermediate)

    scale_blocks(f"{prefix}.0.w2", intermediate)
    fold = source.dtype != torch.float32
    up, down = Fp4Stack.pack(count, read_up, fold=fold), Fp4Stack.pack(count, read_down, fold=fold)
    if fold and not (up.folded and down.folded):
        warn_unfolded(prefix)
    return Fp4Experts(up, down, swiglu_limit)


def _read_fp4(source: ModelSource, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    blocks, scale = scale_blocks(name, columns), columns**-0.5 / _RANDOM_FP4_RMS
    pairs = source.weights.read(f"{name}.weight", (rows, columns // 2), torch.int8)
    exponents = source.weights.read(f"{name}.scale", (rows, blocks), torch.float8_e8m0fnu, mean=scale)
    return pairs.view(torch.uint8), exponents.view(torch.uint8)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
