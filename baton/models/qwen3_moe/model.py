"""The dense decoder, with softmax-routed experts and no shared one."""

from baton.models.base import Model, ModelSource
from baton.models.dense.model import Decoder, honoured_settings
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.moe import MoE
from baton.models.layers.routers import load_softmax_router
from baton.models.quantization.method import Mlp
from baton.models.qwen3_moe.config import parse_config

__all__ = ["build", "honoured_settings"]


def build(source: ModelSource) -> Model:
    config = parse_config(source.config)
    hidden = config.hidden_size

    def load_mlp(layer: int, prefix: str) -> FeedForward | MoE:
        if not config.has_experts(layer):
            return FeedForward(source, prefix, Mlp(hidden, config.intermediate_size))
        router = load_softmax_router(
            source,
            f"{prefix}.gate",
            hidden=hidden,
            experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            normalise=config.norm_topk_prob,
        )
        return MoE(source, prefix, router, Mlp(hidden, config.moe_intermediate_size))

    return Decoder(source, config, load_mlp)
