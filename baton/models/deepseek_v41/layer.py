"""One layer of the backbone or of the draft model: attention and a mixture of experts, each inside mHC."""

from torch import Tensor

from baton.kernels.mhc import MhcWeights, Streams, enter_sublayer
from baton.models.base import ModelSource
from baton.models.deepseek_v41.attention import Attention
from baton.models.deepseek_v41.config import V41Config
from baton.models.deepseek_v41.rotary import RotaryTables
from baton.models.layers.mhc import load_mhc
from baton.models.layers.moe import MoE


class Layer:
    """The caller runs `attention` between `before_attention` and `after_attention`."""

    def __init__(self, config: V41Config, source: ModelSource, index: int, rotary: RotaryTables) -> None:
        drafts = config.is_draft_stage(index)
        self.attention = Attention(config, source, index, rotary)
        self._attention_mhc, self._moe_mhc = (sublayer_mhc(config, source, index, name) for name in ("attn", "ffn"))
        self._moe = MoE.load(
            source,
            f"{config.layer_name(index)}.ffn",
            hidden=config.hidden_size,
            intermediate=config.moe_intermediate_size,
            experts=config.dspark_n_routed_experts if drafts else config.n_routed_experts,
            top_k=config.dspark_num_experts_per_tok if drafts else config.num_experts_per_tok,
            scaling=config.routed_scaling_factor,
            normalise=config.norm_topk_prob,
            swiglu_limit=config.swiglu_limit,
            routes_images=config.vision is not None and not drafts,
        )

    def before_attention(self, streams: Streams) -> tuple[Tensor, Streams]:
        """Attention's input, and the streams that await its output."""
        return enter_sublayer(streams, self._attention_mhc)

    def after_attention(self, attended: Tensor, streams: Streams, in_image: Tensor | None = None) -> Streams:
        x, streams = enter_sublayer(streams._replace(pending=attended), self._moe_mhc)
        return streams._replace(pending=self._moe(x, in_image))


def sublayer_mhc(config: V41Config, source: ModelSource, layer: int, sublayer: str) -> MhcWeights:
    return load_mhc(
        source,
        config.layer_name(layer),
        sublayer,
        width=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        gate_eps=config.hc_eps,
        rounds=config.hc_sinkhorn_iters,
    )
