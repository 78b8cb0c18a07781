"""DeepSeek-V3.2's and V3's config.json, typed and checked. GLM's models extend it."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from msgspec import Meta, Struct

from baton.models.deepseek.config import (
    Count,
    Index,
    Positive,
    Problem,
    RopeScaling,
    Width,
    convert,
    not_powers_of_two,
    refuse,
)

INNER_NORM_EPS = 1e-6  # of the latents' and the index keys' norms, which no config gives
Config = TypeVar("Config", bound="V32Config")


class V32Config(Struct, frozen=True, kw_only=True):
    """A key with a literal type admits only the values that are implemented."""

    index_rotates_adjacent_pairs: ClassVar[bool] = False  # otherwise it pairs the two halves of the rotated channels

    model_type: str
    root: str = "model"  # the prefix of the decoder's tensors, which config.json does not give
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    max_position_embeddings: Count
    rms_norm_eps: Positive
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Index = 0

    num_attention_heads: Count
    q_lora_rank: Count
    kv_lora_rank: Annotated[int, Meta(ge=16)]
    qk_nope_head_dim: Count
    qk_rope_head_dim: Annotated[int, Meta(ge=16)]
    v_head_dim: Count
    attention_bias: bool = False
    rope_interleave: bool = True
    rope_theta: Positive
    rope_scaling: RopeScaling | None = None

    index_n_heads: Count = 64
    index_head_dim: Width = 128
    index_topk: Count = 2048
    index_share_for_mtp_iteration: bool = False  # a round's later drafts reuse the selection of its first

    first_k_dense_replace: Index
    moe_layer_freq: Literal[1] = 1
    intermediate_size: Count
    moe_intermediate_size: Count
    n_routed_experts: Count
    n_shared_experts: Count = 1
    num_experts_per_tok: Count
    n_group: Count
    topk_group: Count
    hidden_act: Literal["silu"] = "silu"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool
    routed_scaling_factor: Positive

    @property
    def latent_norm_eps(self) -> float:
        return INNER_NORM_EPS

    @property
    def mlp_limit(self) -> float:
        return math.inf

    @property
    def softmax_scale(self) -> float:
        yarn = self.rope_scaling
        growth = 1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor, 1)) if yarn else 1
        return growth**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def layer_name(self, layer: int) -> str:
        """The MTP layer is numbered on from the backbone's."""
        return f"{self.root}.layers.{layer}"

    def has_indexer(self, layer: int) -> bool:
        """A layer without one reuses the last selection. If there is none, it attends to every position."""
        return self.model_type != "deepseek_v3"

    def has_experts(self, layer: int) -> bool:
        return layer >= min(self.first_k_dense_replace, self.num_hidden_layers)

    def problems(self) -> Iterator[Problem]:
        yield from not_powers_of_two(self, "kv_lora_rank", "index_head_dim", "index_n_heads", "n_group")
        if self.qk_rope_head_dim:
            yield from not_powers_of_two(self, "qk_rope_head_dim")
        for key, supported in (("attention_bias", False), ("rope_interleave", True)):
            if getattr(self, key) != supported:
                yield key, f"is supported only when {str(supported).lower()}"
        if self.rope_scaling and self.rope_scaling.mscale != self.rope_scaling.mscale_all_dim:
            yield "rope_scaling", "is supported only with mscale equal to mscale_all_dim"
        if self.model_type != "deepseek_v3" and self.qk_rope_head_dim > self.index_head_dim:
            yield "qk_rope_head_dim", "must not exceed index_head_dim"
        group_size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or group_size < 2:
            yield "n_group", "must divide n_routed_experts into groups of at least two"
        if self.topk_group > self.n_group:
            yield "topk_group", "must not exceed n_group"
        if self.num_experts_per_tok > self.topk_group * group_size:
            yield "num_experts_per_tok", "must not exceed the experts in topk_group groups"


def parse_config(config_json: dict[str, Any]) -> V32Config:
    return parse_as(V32Config, config_json)


def parse_as(kind: type[Config], config_json: dict[str, Any], root: str = "model") -> Config:
    config = convert(config_json | _rope_keys(config_json) | {"root": root}, kind)
    refuse(config.problems())
    return config


def _rope_keys(config_json: dict[str, Any]) -> dict[str, Any]:
    """As in transformers 5, `rope_parameters` overrule a leftover `rope_theta` or a null `rope_scaling`."""
    saved = config_json.get("rope_parameters")
    if not isinstance(rope := config_json.get("rope_scaling") or saved, dict):
        return {}
    thetas = (each.get("rope_theta") for each in (rope, config_json, saved) if isinstance(each, dict))
    is_scaled = rope.get("rope_type", rope.get("type", "yarn" if "factor" in rope else "default")) != "default"
    return {"rope_theta": next(filter(None, thetas), None), "rope_scaling": rope if is_scaled else None}
