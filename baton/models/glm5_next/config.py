"""The text model's part of config.json, typed and checked."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from baton.errors import CheckpointError
from baton.kernels.deltanet import Heads
from baton.kernels.deltanet.convolution.operands import MAX_TAPS
from baton.models.base import ModelSource
from baton.models.deepseek.config import Count, Positive, Problem, not_powers_of_two
from baton.models.deepseek_v32.config import parse_as
from baton.models.deltanet.config import StateWidth
from baton.models.glm_moe_dsa.config import GlmConfig

# Sparse attention has had three names.
LayerType = Literal["linear_attention", "indexed_attention", "deepseek_sparse_attention", "full_attention"]
# Releases give these keys inside `linear_attn_config`.
_LINEAR_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


class Glm5NextConfig(GlmConfig, frozen=True, kw_only=True):
    layer_lists: ClassVar[tuple[str, ...]] = (*GlmConfig.layer_lists, "layer_types")

    layer_types: tuple[LayerType, ...] | None = None
    qk_rope_head_dim: Literal[0] = 0
    rope_theta: float | None = None  # type: ignore[assignment]  # nothing is rotated
    swiglu_limit: Positive = 10.0

    index_kpool: Count = 16
    index_kpool_compress: bool = True
    index_kpool_always_select_tail: bool = True

    linear_num_heads: Count = 64
    linear_head_dim: StateWidth = 128
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=MAX_TAPS)] = 4
    linear_lower_bound: Annotated[float, Meta(le=0)] | None = -5.0

    mhc: bool = True
    hc_mult: Literal[4] = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: Positive = 1e-6

    @property
    def latent_norm_eps(self) -> float:
        return self.rms_norm_eps

    @property
    def mlp_limit(self) -> float:
        return self.swiglu_limit

    @property
    def linear_heads(self) -> Heads:
        return Heads(self.linear_num_heads, self.linear_num_heads, self.linear_head_dim, self.linear_head_dim)

    def is_linear(self, layer: int) -> bool:
        return self.layer_types[layer] == "linear_attention" if self.layer_types else layer % 4 != 3

    def first_attention_layer(self) -> int:
        layers = self.num_hidden_layers
        return next((layer for layer in range(layers) if not self.is_linear(layer)), layers)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from not_powers_of_two(self, "index_kpool")
        if self.first_attention_layer() == self.num_hidden_layers:
            yield "layer_types", "must have a layer with sparse attention"
        if self.index_topk % self.index_kpool:
            yield "index_kpool", "must divide index_topk"
        for key in ("index_kpool_compress", "index_kpool_always_select_tail", "mhc"):
            if not getattr(self, key):
                yield key, "is supported only when true"


def parse_config(source: ModelSource) -> Glm5NextConfig:
    text: dict[str, Any] = _section(source.config, "text_config") or source.config
    outer = {key: source.config.get(key) for key in ("model_type", "tie_word_embeddings")}
    merged = text | {key: value for key, value in outer.items() if value}
    merged |= {"rope_scaling": None, "rope_parameters": None}  # nothing is rotated, so no score is scaled for YaRN
    if linear := _section(text, "linear_attn_config"):
        merged |= {key: linear[inner] for inner, key in _LINEAR_KEYS.items() if inner in linear}
        if merged.get("linear_lower_bound") is None and linear.get("safe_gate", True):
            merged["linear_lower_bound"] = -5.0
    root = "model" if source.weights.lacks("model.language_model.norm.weight") else "model.language_model"
    return parse_as(Glm5NextConfig, merged, root)


def _section(config_json: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := config_json.get(key) or {}, dict):
        raise CheckpointError(f"config.json: {key} must be an object")
    return section
