"""A mixture of FP4 experts beside one shared FP8 expert."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.kernels.activations import Rows, quantise, swiglu
from baton.kernels.block_scales import SCALE_BLOCK
from baton.kernels.fp4_moe import Fp4Experts, fp4_moe, pair_rows
from baton.kernels.fp4_weights import NVFP4_BLOCK, Fp4Stack
from baton.kernels.fp8_linear import Fp8Matrix, fp8_linear
from baton.kernels.moe_routing import Gate, combine, route
from baton.models.base import ModelSource
from baton.models.layers.linear import Fp8Linear, scale_blocks, warn_unfolded

logger = logging.getLogger(__name__)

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
        gate: Gate,
        *,
        intermediate: int,
        swiglu_limit: float,
        tile: int = SCALE_BLOCK,
    ) -> MoE:
        """`tile` is that of the shared expert's scales."""
        (experts, hidden), shared = gate.weight.shape, f"{prefix}.shared_experts"
        return cls(
            gate,
            load_experts(source, f"{prefix}.experts", experts, hidden, intermediate, swiglu_limit),
            Fp8Linear.load(
                source, {f"{shared}.w1": intermediate, f"{shared}.w3": intermediate}, hidden, 1, tile
            ).matrix,
            Fp8Linear.load(source, {f"{shared}.w2": hidden}, intermediate, 1, tile).matrix,
        )

    def route(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32 [T, top_k], best first) and their float32 weights."""
        return route(x, self.gate, in_image, ids)

    def __call__(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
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
        routed = fp4_moe(rounded if self.experts.up.folded else exact, *self.route(x, in_image, ids), self.experts)
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)
        return combine(routed, shared)


def load_gate(
    source: ModelSource,
    prefix: str,
    *,
    hidden: int,
    experts: int,
    top_k: int,
    scaling: float,
    normalise: bool,
    routes_images: bool = False,
    hashed_ids: int = 0,
) -> Gate:
    """With `hashed_ids`, the size of the vocabulary, text is routed by a table."""
    read, name = source.weights.read, f"{prefix}.gate"
    weight = read(f"{name}.weight", (experts, hidden), source.dtype, std=hidden**-0.5)
    bias = torch.zeros(experts, device=source.device) if hashed_ids else read(f"{name}.bias", (experts,), torch.float32)
    image_bias = read(f"{name}.bias_vl", (experts,), torch.float32) if routes_images else None
    table = _read_table(source, f"{name}.tid2eid", hashed_ids, top_k, experts) if hashed_ids else None
    return Gate(weight, bias, top_k, scaling, normalise, image_bias, table)


def _read_table(source: ModelSource, name: str, ids: int, top_k: int, experts: int) -> Tensor:
    if source.settings.weights == "random":
        return source.weights.read(name, (ids, experts), torch.float32, std=1).topk(top_k).indices.int()
    table = source.weights.read(name, (ids, top_k), torch.int64)
    if table.min() < 0 or table.max() >= experts:
        raise CheckpointError(f"tensor {name} names an expert outside 0 to {experts - 1}")
    return table.int()


def load_experts(
    source: ModelSource, prefix: str, count: int, hidden: int, intermediate: int, swiglu_limit: float
) -> Fp4Experts:
    """Reads `{prefix}.{expert}.w1`, `w2` and `w3`, as MXFP4 or NVFP4. One checkpoint may hold both kinds."""
    nvfp4 = source.weights.lacks(f"{prefix}.0.w1.scale") and not source.weights.lacks(f"{prefix}.0.w1.weight_scale")
    read = functools.partial(_read_nvfp4 if nvfp4 else _read_mxfp4, source)
    pack: Callable[..., Fp4Stack] = Fp4Stack.pack_nvfp4 if nvfp4 else Fp4Stack.pack

    def read_up(expert: int) -> tuple[Tensor, ...]:
        gate, up = (read(f"{prefix}.{expert}.{name}", intermediate, hidden) for name in ("w1", "w3"))
        return tuple(map(pair_rows, gate, up))

    def read_down(expert: int) -> tuple[Tensor, ...]:
        return read(f"{prefix}.{expert}.w2", hidden, intermediate)

    scale_blocks(f"{prefix}.0.w1", hidden)
    scale_blocks(f"{prefix}.0.w2", intermediate)
    fold = source.dtype != torch.float32
    up, down = pack(count, read_up, fold=fold), pack(count, read_down, fold=fold)
    if fold and (up.nvfp4 or down.nvfp4):
        logger.warning("%s: NVFP4 scales that are not MXFP4's need the exact kernel, which is slower", prefix)
    elif fold and not (up.folded and down.folded):
        warn_unfolded(prefix)
    return Fp4Experts(up, down, swiglu_limit)


def _read_mxfp4(source: ModelSource, name: str, rows: int, columns: int) -> tuple[Tensor, ...]:
    read, scale = source.weights.read, columns**-0.5 / _RANDOM_FP4_RMS
    pairs = read(f"{name}.weight", (rows, columns // 2), torch.int8)
    exponents = read(f"{name}.scale", (rows, columns // SCALE_BLOCK), torch.float8_e8m0fnu, mean=scale)
    return pairs.view(torch.uint8), exponents.view(torch.uint8)


def _read_nvfp4(source: ModelSource, name: str, rows: int, columns: int) -> tuple[Tensor, ...]:
    read = source.weights.read
    pairs = read(f"{name}.weight", (rows, columns // 2), torch.uint8)
    scales = read(f"{name}.weight_scale", (rows, columns // NVFP4_BLOCK), torch.float8_e4m3fn)
    return pairs, scales.view(torch.uint8), read(f"{name}.weight_scale_2", (), torch.float32).expand(rows)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
