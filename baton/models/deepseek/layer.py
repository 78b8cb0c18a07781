"""One layer of a backbone or of a draft model: attention and a mixture of experts, each inside mHC."""

from typing import Generic, TypeVar

from torch import Tensor

from baton.kernels.gemm.activations import Input
from baton.kernels.mhc import MhcWeights, Streams, enter_sublayer
from baton.models.base import ModelSource
from baton.models.deepseek.attention import WindowAttention
from baton.models.deepseek.config import StreamConfig
from baton.models.layers.mhc import load_mhc
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import load_v4_router
from baton.models.quantization.method import Mlp

AnyAttention = TypeVar("AnyAttention", bound=WindowAttention, covariant=True)


class StreamLayer(Generic[AnyAttention]):
    """The caller runs `attention` between `before_attention` and `after_attention`."""

    def __init__(
        self,
        config: StreamConfig,
        source: ModelSource,
        index: int,
        attention: AnyAttention,
        *,
        experts: int,
        top_k: int,
        hashed: bool = False,
    ) -> None:
        self.attention = attention
        attention_mhc, moe_mhc = (sublayer_mhc(config, source, index, name) for name in ("attn", "ffn"))
        prefix, inner, limit = f"{config.layer_name(index)}.ffn", config.moe_intermediate_size, config.swiglu_limit
        router = load_v4_router(
            source,
            prefix,
            hidden=config.hidden_size,
            experts=experts,
            top_k=top_k,
            scaling=config.routed_scaling_factor,
            normalise=config.norm_topk_prob and (top_k > 1 or config.normalises_lone_expert),
            routes_images=config.vision is not None and not config.is_draft_stage(index),
            hashed_ids=config.vocab_size if hashed else 0,
        )
        expert = Mlp(config.hidden_size, inner, ("w1", "w3", "w2"), limit)
        self._moe = MoE(source, prefix, router, expert, SharedExpert("shared_experts", inner))
        self._attention_mhc = attention_mhc._replace(rounds_input=attention.takes_rounded_rows)
        self._moe_mhc = moe_mhc._replace(rounds_input=self._moe.experts.takes_rounded_rows)

    def before_attention(self, streams: Streams) -> tuple[Input, Streams]:
        """Attention's input, and the streams that await its output."""
        return enter_sublayer(streams, self._attention_mhc)

    def after_attention(
        self,
        attended: Tensor,
        streams: Streams,
        rows: Tensor,
        in_image: Tensor | None = None,
        ids: Tensor | None = None,
    ) -> Streams:
        x, streams = enter_sublayer(streams._replace(pending=attended), self._moe_mhc)
        return streams._replace(pending=self._moe(x.values, in_image, ids, rows=rows, rounded=x.rounded))


def sublayer_mhc(config: StreamConfig, source: ModelSource, layer: int, sublayer: str) -> MhcWeights:
    return load_mhc(
        source,
        config.layer_name(layer),
        sublayer,
        width=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        gate_eps=config.hc_eps,
        rounds=config.hc_sinkhorn_iters,
    )._replace(reads_own_gates=config.reads_own_gates)
