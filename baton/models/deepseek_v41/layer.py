"""One layer of the backbone or of the draft model: attention and a mixture of experts, each inside mHC."""

from functools import partial

from torch import Tensor

from baton.kernels.mhc import Streams, enter_sublayer
from baton.models.base import ModelSource
from baton.models.deepseek_v41.config import V41Config
from baton.models.layers.mhc import load_mhc
from baton.models.layers.moe import MoE


class Layer:
    """Everything around attention. The caller attends between `before_attention` and `after_attention`."""

    def __init__(self, config: V41Config, source: ModelSource, prefix: str, *, experts: int, top_k: int) -> None:
        mhc = partial(
            load_mhc,
            source,
            prefix,
            width=config.hidden_size,
            norm_eps=config.rms_norm_eps,
            gate_eps=config.hc_eps,
            rounds=config.hc_sinkhorn_iters,
        )
        self._attention_mhc, self._moe_mhc = mhc("attn"), mhc("ffn")
        self.moe = MoE.load(
            source,
            f"{prefix}.ffn",
            hidden=config.hidden_size,
            intermediate=config.moe_intermediate_size,
            experts=experts,
            top_k=top_k,
            scaling=config.routed_scaling_factor,
            normalise=config.norm_topk_prob,
            swiglu_limit=config.swiglu_limit,
        )

    def before_attention(self, streams: Streams) -> tuple[Tensor, Streams]:
        """Attention's input, and the streams that await its output."""
        return enter_sublayer(streams, self._attention_mhc)

    def after_attention(self, attended: Tensor, streams: Streams) -> Streams:
        x, streams = enter_sublayer(streams._replace(pending=attended), self._moe_mhc)
        return streams._replace(pending=self.moe(x))
