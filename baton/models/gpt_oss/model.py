"""The dense decoder, with gpt-oss's experts in every layer."""

from baton.models.base import Model, ModelSource
from baton.models.dense.model import Decoder, honoured_settings
from baton.models.gpt_oss.config import parse_config
from baton.models.layers.moe import MoE
from baton.models.layers.routers import load_softmax_router
from baton.models.quantization.method import Mlp

__all__ = ["build", "honoured_settings"]


def build(source: ModelSource) -> Model:
    config = parse_config(source.config)
    expert = Mlp(
        config.hidden_size,
        config.intermediate_size,
        limit=config.swiglu_limit,
        slope=config.swiglu_alpha,
        up_offset=1.0,
        bias=True,
        interleaved=True,
    )

    def load_mlp(layer: int, prefix: str) -> MoE:
        router = load_softmax_router(
            source,
            f"{prefix}.router",
            hidden=config.hidden_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            normalise=True,
            bias=True,
        )
        return MoE(source, prefix, router, expert)

    return Decoder(source, config, load_mlp)
