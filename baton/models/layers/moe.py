"""A mixture of FP4 experts beside one shared FP8 expert."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.distributed.shards import deal, matrix_shard
from baton.errors import CheckpointError
from baton.kernels.gemm.activations import Rows, quantise, swiglu
from baton.kernels.gemm.block_scales import SCALE_BLOCK
from baton.kernels.gemm.fp8 import Fp8Matrix, fp8_linear
from baton.kernels.moe.fp4 import Fp4Experts, fp4_moe, pair_rows
from baton.kernels.moe.fp4.weights import NVFP4_BLOCK, Fp4Stack
from baton.kernels.moe.routing import Gate, route
from baton.models.base import ModelSource
from baton.models.layers.expert_share import ExpertShare
from baton.models.layers.linear import Fp8Linear, scale_blocks, warn_unfolded

logger = logging.getLogger(__name__)

_RANDOM_FP4_RMS = 2.9  # of uniformly drawn codes


@dataclass(frozen=True)
class MoE:
    gate: Gate
    share: ExpertShare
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
        (count, hidden), shared = gate.weight.shape, f"{prefix}.shared_experts"
        share = ExpertShare(source, count, intermediate, SCALE_BLOCK)
        experts = load_experts(
            source, f"{prefix}.experts", share.experts, hidden, intermediate, swiglu_limit, share.inner
        )
        own, up_parts = deal(intermediate, SCALE_BLOCK, source.ranks.tensor), (f"{shared}.w1", f"{shared}.w3")
        up = Fp8Linear.load(source, dict.fromkeys(up_parts, intermediate), hidden, 1, tile, rows=own)
        down = Fp8Linear.load(source, {f"{shared}.w2": hidden}, intermediate, 1, tile, columns=own)
        return cls(gate, share, experts, up.matrix, down.matrix)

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

        def run(rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            operand = (rounded if rows is x else quantise(rows)) if self.experts.up.folded else Rows.unrounded(rows)
            return fp4_moe(operand, chosen, weights, self.experts, self.share.among)

        def await_shared() -> Tensor:
            if side is not None:
                torch.cuda.current_stream().wait_stream(side)
            return shared

        return self.share.mix(x, *self.route(x, in_image, ids), run, await_shared)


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
    source: ModelSource,
    prefix: str,
    held: range,
    hidden: int,
    intermediate: int,
    swiglu_limit: float,
    inner: range | None = None,
) -> Fp4Experts:
    """Reads `{prefix}.{expert}.w1`, `w2` and `w3`, as MXFP4 or NVFP4. One checkpoint may hold both kinds.

    `inner` is the run of the intermediate width to hold.
    """
    nvfp4 = source.weights.lacks(f"{prefix}.0.w1.scale") and not source.weights.lacks(f"{prefix}.0.w1.weight_scale")
    read, inner = functools.partial(_read_nvfp4 if nvfp4 else _read_mxfp4, source), inner or range(intermediate)
    pack: Callable[..., Fp4Stack] = Fp4Stack.pack_nvfp4 if nvfp4 else Fp4Stack.pack

    def read_up(index: int) -> tuple[Tensor, ...]:
        names = (f"{prefix}.{held[index]}.{name}" for name in ("w1", "w3"))
        gate, up = (read(name, intermediate, hidden, (inner, range(hidden))) for name in names)
        return tuple(map(pair_rows, gate, up))

    def read_down(index: int) -> tuple[Tensor, ...]:
        return read(f"{prefix}.{held[index]}.w2", hidden, intermediate, (range(hidden), inner))

    scale_blocks(f"{prefix}.0.w1", hidden)
    scale_blocks(f"{prefix}.0.w2", intermediate)
    fold = source.dtype != torch.float32
    up, down = pack(len(held), read_up, fold=fold), pack(len(held), read_down, fold=fold)
    if fold and (up.nvfp4 or down.nvfp4):
        logger.warning("%s: NVFP4 scales that are not MXFP4's need the exact kernel, which is slower", prefix)
    elif fold and not (up.folded and down.folded):
        warn_unfolded(prefix)
    return Fp4Experts(up, down, swiglu_limit)


def _read_mxfp4(
    source: ModelSource, name: str, rows: int, columns: int, own: tuple[range, range]
) -> tuple[Tensor, ...]:
    read, scale = source.weights.read, columns**-0.5 / _RANDOM_FP4_RMS
    pairs = read(f"{name}.weight", (rows, columns // 2), torch.int8, shard=matrix_shard(*own, 1, 2))
    shape, shard = (rows, columns // SCALE_BLOCK), matrix_shard(*own, 1, SCALE_BLOCK)
    exponents = read(f"{name}.scale", shape, torch.float8_e8m0fnu, mean=scale, shard=shard)
    return pairs.view(torch.uint8), exponents.view(torch.uint8)


def _read_nvfp4(
    source: ModelSource, name: str, rows: int, columns: int, own: tuple[range, range]
) -> tuple[Tensor, ...]:
    read = source.weights.read
    pairs = read(f"{name}.weight", (rows, columns // 2), torch.uint8, shard=matrix_shard(*own, 1, 2))
    shape, shard = (rows, columns // NVFP4_BLOCK), matrix_shard(*own, 1, NVFP4_BLOCK)
    scales = read(f"{name}.weight_scale", shape, torch.float8_e4m3fn, shard=shard)
    return pairs, scales.view(torch.uint8), read(f"{name}.weight_scale_2", (), torch.float32).expand(len(pairs))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
