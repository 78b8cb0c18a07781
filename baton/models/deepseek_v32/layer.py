"""A decoder layer: latent attention, then a dense SwiGLU or a mixture of experts."""

import math

import torch
from torch import Tensor

from baton.kernels.moe.routing import Gate
from baton.kernels.norm.rms import add_rms_norm
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek_v32.attention import Attention
from baton.models.deepseek_v32.config import V32Config
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import BiasedRouter
from baton.models.quantization.method import Mlp


class Layer:
    def __init__(self, config: V32Config, source: ModelSource, index: int, rotary: Tensor) -> None:
        prefix, drafts = f"model.layers.{index}", index == config.num_hidden_layers
        self._eps = config.rms_norm_eps
        self.input_gain = read_gain(config, source, f"{prefix}.input_layernorm")
        self.attention = Attention(config, source, f"{prefix}.self_attn", rotary, skips_first=drafts)
        self._middle_gain = read_gain(config, source, f"{prefix}.post_attention_layernorm")
        self._mlp: FeedForward | MoE
        if index < config.first_k_dense_replace and not drafts:
            mlp = Mlp(config.hidden_size, config.intermediate_size, limit=math.inf)
            self._mlp = FeedForward(source, f"{prefix}.mlp", mlp)
        else:
            router = BiasedRouter(_load_gate(config, source, f"{prefix}.mlp.gate"))
            expert = Mlp(config.hidden_size, config.moe_intermediate_size, limit=math.inf)
            self._mlp = MoE(source, f"{prefix}.mlp", router, expert, SharedExpert("shared_experts", expert.inner))

    def __call__(
        self, x: Tensor, residual: Tensor, next_gain: Tensor, batch: Batch, cache: CacheTensors
    ) -> tuple[Tensor, Tensor]:
        """From the normed input and the residual stream to the next layer's."""
        x, residual = add_rms_norm(self.attention(x, batch, cache), residual, self._middle_gain, self._eps)
        return add_rms_norm(self._mlp(x), residual, next_gain, self._eps)


def read_gain(config: V32Config, source: ModelSource, name: str) -> Tensor:
    return source.weights.read(f"{name}.weight", (config.hidden_size,), source.dtype, mean=1)


def _load_gate(config: V32Config, source: ModelSource, name: str) -> Gate:
    read, experts, hidden = source.weights.read, config.n_routed_experts, config.hidden_size
    return Gate(
        weight=read(f"{name}.weight", (experts, hidden), source.dtype, std=hidden**-0.5),
        bias=read(f"{name}.e_score_correction_bias", (experts,), torch.float32),
        top_k=config.num_experts_per_tok,
        scaling=config.routed_scaling_factor,
        normalise=config.norm_topk_prob,
        sigmoid=True,
        groups=config.n_group,
        kept_groups=config.topk_group,
    )
