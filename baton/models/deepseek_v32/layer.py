"""A decoder layer: latent attention, then a dense SwiGLU or a mixture of experts."""

import torch
from torch import Tensor

from baton.kernels.moe.routing import Gate
from baton.kernels.norm.rms import add_rms_norm
from baton.models.base import ModelSource
from baton.models.deepseek_v32.attention import Attention
from baton.models.deepseek_v32.config import V32Config
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import BiasedRouter
from baton.models.quantization.method import Mlp


class Layer:
    def __init__(self, config: V32Config, source: ModelSource, index: int, attention: Attention) -> None:
        prefix, self._eps, self.attention = config.layer_name(index), config.rms_norm_eps, attention
        self.input_gain = read_gain(config, source, f"{prefix}.input_layernorm")
        self._middle_gain = read_gain(config, source, f"{prefix}.post_attention_layernorm")
        self._mlp = load_mlp(config, source, index)

    def finish(self, attended: Tensor, residual: Tensor, next_gain: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Everything after attention. Returns the residual stream under `next_gain`, and the stream itself."""
        x, residual = add_rms_norm(attended, residual, self._middle_gain, self._eps)
        return add_rms_norm(self._mlp(x, rows=rows), residual, next_gain, self._eps)


def load_mlp(config: V32Config, source: ModelSource, layer: int) -> FeedForward | MoE:
    prefix = f"{config.layer_name(layer)}.mlp"
    if not config.has_experts(layer):
        return FeedForward(source, prefix, Mlp(config.hidden_size, config.intermediate_size, limit=config.mlp_limit))
    router = BiasedRouter(_load_gate(config, source, f"{prefix}.gate"))
    expert = Mlp(config.hidden_size, config.moe_intermediate_size, limit=config.mlp_limit)
    return MoE(source, prefix, router, expert, SharedExpert("shared_experts", config.n_shared_experts * expert.inner))


def read_gain(config: V32Config, source: ModelSource, name: str) -> Tensor:
    return source.weights.read(f"{name}.weight", (config.hidden_size,), source.dtype, mean=1)


def _load_gate(config: V32Config, source: ModelSource, name: str) -> Gate:
    read, experts, hidden = source.weights.read, config.n_routed_experts, config.hidden_size
    return Gate(
        weight=source.quantization.read_floats(name, experts, hidden),
        bias=read(f"{name}.e_score_correction_bias", (experts,), torch.float32),
        top_k=config.num_experts_per_tok,
        scaling=config.routed_scaling_factor,
        normalise=config.norm_topk_prob,
        sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )
