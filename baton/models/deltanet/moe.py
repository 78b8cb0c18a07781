"""A mixture of unquantised experts. The shared expert is cut to their size and runs among them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.plain_moe import Experts, plain_moe
from baton.kernels.softmax_routing import Routing, choose_experts
from baton.models.deltanet.loading import Loader
from baton.models.layers.head import project_logits

_ROW_ALIGNMENT = 16  # of the router's output; cuBLAS has only slow kernels for odd widths


class Mixture:
    def __init__(self, loader: Loader, prefix: str) -> None:
        config, hidden, count = loader.config, loader.config.hidden_size, loader.config.num_experts
        shared = -(-config.shared_expert_intermediate_size // config.moe_intermediate_size)
        self._routing = Routing(count, config.num_experts_per_tok, shared, config.norm_topk_prob or not config.is_next)
        gates = [
            loader.matrix(f"{prefix}.gate", count, hidden),
            loader.matrix(f"{prefix}.shared_expert_gate", 1, hidden),
        ]
        self._router = F.pad(torch.cat(gates), (0, 0, 0, -(count + 1) % _ROW_ALIGNMENT))
        self._experts = _read_experts(loader, prefix, shared)

    def __call__(self, hidden: Tensor) -> Tensor:
        return plain_moe(hidden, *choose_experts(project_logits(hidden, self._router), self._routing), self._experts)


def _read_experts(loader: Loader, prefix: str, shared: int) -> Experts:
    config, source = loader.config, loader.source
    count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
    gate_up = torch.zeros(count + shared, 2 * inner, hidden, dtype=source.dtype, device=source.device)
    down = gate_up.new_zeros(count + shared, hidden, inner)

    def read_expert(name: str, first: int, width: int) -> None:
        gates, ups = (loader.matrix(f"{name}.{part}", width, hidden).split(inner) for part in ("gate_proj", "up_proj"))
        downs = loader.matrix(f"{name}.down_proj", hidden, width).split(inner, 1)
        for expert, (gate, up, columns) in enumerate(zip(gates, ups, downs, strict=True), first):
            rows = len(gate)
            gate_up[expert, :rows], gate_up[expert, inner : inner + rows], down[expert, :, :rows] = gate, up, columns

    if loader.has(f"{prefix}.experts.gate_up_proj") or loader.has(f"{prefix}.experts.down_proj"):
        for name, stack in (("gate_up_proj", gate_up[:count]), ("down_proj", down[:count])):
            shape = tuple(stack.shape)
            stack.copy_(source.weights.read(f"{prefix}.experts.{name}", shape, source.dtype, std=shape[2] ** -0.5))
    else:
        for expert in range(count):
            read_expert(f"{prefix}.experts.{expert}", expert, inner)
    read_expert(f"{prefix}.shared_expert", count, config.shared_expert_intermediate_size)
    return Experts(gate_up, down)
