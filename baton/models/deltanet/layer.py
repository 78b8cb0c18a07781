"""A pre-norm decoder layer, around either kind of attention."""

from torch import Tensor

from baton.kernels.norm.rms import add_rms_norm
from baton.models.deltanet.loading import Loader
from baton.models.layers.feed_forward import FeedForward
from baton.models.layers.moe import MoE, SharedExpert
from baton.models.layers.routers import load_softmax_router
from baton.models.quantization.method import Mlp


class Layer:
    def __init__(self, loader: Loader, prefix: str, *, has_experts: bool) -> None:
        config = loader.config
        self.input_norm = loader.norm(f"{prefix}.input_layernorm", config.hidden_size)
        self._mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", config.hidden_size)
        self._eps = config.rms_norm_eps
        self._mlp: MoE | FeedForward = (
            _load_moe(loader, f"{prefix}.mlp")
            if has_experts
            else FeedForward(loader.source, f"{prefix}.mlp", Mlp(config.hidden_size, config.intermediate_size))
        )

    def finish(self, attended: Tensor, residual: Tensor, next_norm: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Everything after attention. Returns the residual stream under `next_norm`, and the stream itself."""
        hidden, residual = add_rms_norm(attended, residual, self._mlp_norm, self._eps)
        return add_rms_norm(self._mlp.terms(hidden, rows=rows), residual, next_norm, self._eps)


def _load_moe(loader: Loader, prefix: str) -> MoE:
    config = loader.config
    router = load_softmax_router(
        loader.source,
        f"{prefix}.gate",
        hidden=config.hidden_size,
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        normalise=config.norm_topk_prob or not config.is_next,
        shared_gate=f"{prefix}.shared_expert_gate",
    )
    shared = SharedExpert("shared_expert", config.shared_expert_intermediate_size)
    return MoE(loader.source, prefix, router, Mlp(config.hidden_size, config.moe_intermediate_size), shared)
