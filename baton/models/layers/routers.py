"""The two ways in which families choose a token's experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.errors import CheckpointError
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.kernels.moe.routing import Gate, route
from baton.kernels.moe.softmax_routing import Routing, choose_experts
from baton.models.base import ModelSource

_ROW_ALIGNMENT = 16  # of a router's logits, so that they are stored in whole vectors


class Routes(NamedTuple):
    chosen: Tensor  # int32 [T, top_k], best first
    weights: Tensor  # float32 [T, top_k]
    shared_logits: Tensor | None = None  # [T, 1]; their sigmoid weighs the shared expert


@dataclass(frozen=True)
class BiasedRouter:
    """DeepSeek's: a learnt bias steers the choice, and stays out of the weights."""

    gate: Gate

    @property
    def experts(self) -> int:
        return len(self.gate.weight)

    def __call__(self, x: Tensor, in_image: Tensor | None, ids: Tensor | None, held: range | None) -> Routes:
        return Routes(*route(x, self.gate, in_image, ids, held))


@dataclass(frozen=True)
class SoftmaxRouter:
    """Qwen's and gpt-oss's: the best by softmax, and perhaps a sigmoid gate on the shared expert."""

    weight: Tensor  # the experts' rows, then any gate's, then padding
    routing: Routing
    gates_shared: bool
    bias: Tensor | None = None  # float32 [experts]

    @property
    def experts(self) -> int:
        return self.routing.experts

    def visiting(self, pieces: int) -> "SoftmaxRouter":
        """Also sends every token to so many experts after the routed ones, with the gate's weight."""
        return SoftmaxRouter(self.weight, self.routing._replace(shared=pieces), False, self.bias)

    def __call__(self, x: Tensor, in_image: Tensor | None, ids: Tensor | None, held: range | None) -> Routes:
        logits = dense_linear(x, DenseMatrix(self.weight), float32=True)
        return Routes(
            *choose_experts(logits, self.routing, self.bias, held),
            logits[:, self.experts, None] if self.gates_shared else None,
        )


Router = BiasedRouter | SoftmaxRouter


def load_softmax_router(
    source: ModelSource,
    name: str,
    *,
    hidden: int,
    experts: int,
    top_k: int,
    normalise: bool,
    shared_gate: str | None = None,
    bias: bool = False,
) -> SoftmaxRouter:
    """`name` and `shared_gate` are the prefixes of the tensors."""
    rows = {name: experts, shared_gate: 1} if shared_gate else {name: experts}
    weight = torch.cat([source.quantization.read_floats(each, count, hidden) for each, count in rows.items()])
    width = -(-len(weight) // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    offset = source.weights.read(f"{name}.bias", (experts,), torch.float32, std=0.1) if bias else None
    routing = Routing(experts, top_k, 0, normalise)
    return SoftmaxRouter(pad(weight, (0, 0, 0, width - len(weight))), routing, bool(shared_gate), offset)


def load_v4_router(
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
) -> BiasedRouter:
    """With `hashed_ids`, the size of the vocabulary, text is routed by a table."""
    read, name = source.weights.read, f"{prefix}.gate"
    weight = source.quantization.read_floats(name, experts, hidden)
    bias = torch.zeros(experts, device=source.device) if hashed_ids else read(f"{name}.bias", (experts,), torch.float32)
    image_bias = read(f"{name}.bias_vl", (experts,), torch.float32) if routes_images else None
    table = _read_table(source, f"{name}.tid2eid", hashed_ids, top_k, experts) if hashed_ids else None
    return BiasedRouter(Gate(weight, bias, top_k, scaling, normalise, image_bias, table))


def _read_table(source: ModelSource, name: str, ids: int, top_k: int, experts: int) -> Tensor:
    if source.settings.weights == "random":
        return source.weights.read(name, (ids, experts), torch.float32, std=1).topk(top_k).indices.int()
    table = source.weights.read(name, (ids, top_k), torch.int64)
    if table.min() < 0 or table.max() >= experts:
        raise CheckpointError(f"tensor {name} names an expert outside 0 to {experts - 1}")
    return table.int()
