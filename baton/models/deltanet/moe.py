"""A mixture of unquantised experts.

A rank that serves every pair cuts the shared expert to their size, and runs it among them.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.distributed.shards import PLAIN_UNIT, deal
from baton.kernels.moe.plain import Experts, plain_moe
from baton.kernels.moe.softmax_routing import Routing, choose_experts
from baton.models.deltanet.loading import Loader
from baton.models.dense.feed_forward import FeedForward
from baton.models.layers.expert_share import ExpertShare
from baton.models.layers.head import project_logits

_ROW_ALIGNMENT = 16  # of the router's output; cuBLAS has only slow kernels for odd widths


class Mixture:
    def __init__(self, loader: Loader, prefix: str) -> None:
        config, source, hidden, count = (
            loader.config,
            loader.source,
            loader.config.hidden_size,
            loader.config.num_experts,
        )
        self._process_group, width = source.ranks.all, config.shared_expert_intermediate_size
        self._share = share = ExpertShare(source, count, config.moe_intermediate_size, PLAIN_UNIT)
        gates = [
            loader.matrix(f"{prefix}.gate", count, hidden),
            loader.matrix(f"{prefix}.shared_expert_gate", 1, hidden),
        ]
        self._router = F.pad(torch.cat(gates), (0, 0, 0, -(count + 1) % _ROW_ALIGNMENT))
        self._shared = FeedForward(source, f"{prefix}.shared_expert", hidden, width) if share.among else None
        self._experts = _read_experts(
            loader, prefix, share, range(0) if self._shared else deal(width, PLAIN_UNIT, self._process_group)
        )
        pieces = len(self._experts.down) - len(share.experts)
        self._routing = Routing(count, config.num_experts_per_tok, pieces, config.norm_topk_prob or not config.is_next)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits, shared = project_logits(hidden, self._router), self._shared
        routes = choose_experts(logits, self._routing)
        run = partial(plain_moe, experts=self._experts, among=self._share.among)
        if shared is None:
            return self._process_group.all_reduce(run(hidden, *routes).sum(1))
        gate = logits[:, self._routing.experts, None].sigmoid()
        return self._share.mix(hidden, *routes, run, lambda: shared.own_term(hidden).mul_(gate))


def _read_experts(loader: Loader, prefix: str, share: ExpertShare, shared: range) -> Experts:
    """The rank's routed experts, then the run `shared` of the shared expert in pieces of their size."""
    config, source = loader.config, loader.source
    hidden, whole, count, inner = config.hidden_size, config.moe_intermediate_size, len(share.experts), len(share.inner)
    gate_up = torch.zeros(count + -(-len(shared) // inner), 2 * inner, hidden, dtype=source.dtype, device=source.device)
    down = gate_up.new_zeros(len(gate_up), hidden, inner)

    def read_expert(name: str, first: int, width: int, own: range) -> None:
        gates, ups = (
            loader.matrix(f"{name}.{part}_proj", width, hidden, {0: [own]}).split(inner) for part in ("gate", "up")
        )
        downs = loader.matrix(f"{name}.down_proj", hidden, width, {1: [own]}).split(inner, 1)
        for expert, (gate, up, columns) in enumerate(zip(gates, ups, downs, strict=True), first):
            rows = len(gate)
            gate_up[expert, :rows], gate_up[expert, inner : inner + rows], down[expert, :, :rows] = gate, up, columns

    def read_fused(name: str, rows: int, columns: int, axis: int, *runs: range) -> Tensor:
        shape, shard = (config.num_experts, rows, columns), {0: [share.experts], axis: list(runs)}
        return source.weights.read(f"{prefix}.experts.{name}", shape, source.dtype, std=columns**-0.5, shard=shard)

    if loader.has(f"{prefix}.experts.gate_up_proj") or loader.has(f"{prefix}.experts.down_proj"):
        up_rows = range(whole + share.inner.start, whole + share.inner.stop)
        gate_up[:count] = read_fused("gate_up_proj", 2 * whole, hidden, 1, share.inner, up_rows)
        down[:count] = read_fused("down_proj", hidden, whole, 2, share.inner)
    else:
        for index, expert in enumerate(share.experts):
            read_expert(f"{prefix}.experts.{expert}", index, whole, share.inner)
    if shared:
        read_expert(f"{prefix}.shared_expert", count, config.shared_expert_intermediate_size, shared)
    return Experts(gate_up, down)
