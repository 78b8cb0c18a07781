"""DeepSeek-V3.2's and V3's config.json, typed and checked."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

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
    quantisation_problems,
    refuse,
)

INNER_NORM_EPS = 1e-6  # of the latents' and the index keys' norms, which no config gives
_QUANTISATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class V32Config(Struct, frozen=True, kw_only=True):
    """A key with a literal type admits only the values that are implemented."""

    model_type: Literal["deepseek_v3", "deepseek_v32"]
    quantization_config: dict[str, Any] | None = None
    vocab_size: Count
    hidden_size: Width
    num_hidden_layers: Count
    max_position_embeddings: Count
    rms_norm_eps: Positive
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Index = 0

    num_attention_heads: Count
    q_lora_rank: Width
    kv_lora_rank: Width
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

    first_k_dense_replace: Index
    moe_layer_freq: Literal[1] = 1
    intermediate_size: Width
    moe_intermediate_size: Width
    n_routed_experts: Count
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count
    n_group: Count
    topk_group: Count
    hidden_act: Literal["silu"] = "silu"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool
    routed_scaling_factor: Positive

    @property
    def has_indexer(self) -> bool:
        return self.model_type == "deepseek_v32"

    @property
    def softmax_scale(self) -> float:
        yarn = self.rope_scaling
        growth = 1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor, 1)) if yarn else 1
        return growth**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)


def parse_config(config_json: dict[str, Any]) -> V32Config:
    if isinstance(rope := config_json.get("rope_parameters"), dict):  # as transformers 5 saves it
        scaling = None if rope.get("rope_type") == "default" else rope
        config_json = {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling} | config_json
    config = convert(config_json, V32Config)
    refuse(_problems(config))
    return config


def _problems(config: V32Config) -> Iterator[Problem]:
    yield from quantisation_problems(config.quantization_config, _QUANTISATION)
    yield from not_powers_of_two(
        config, "kv_lora_rank", "qk_rope_head_dim", "index_head_dim", "index_n_heads", "n_group"
    )
    for key, supported in (("tie_word_embeddings", False), ("attention_bias", False), ("rope_interleave", True)):
        if getattr(config, key) != supported:
            yield key, f"is supported only when {str(supported).lower()}"
    if config.rope_scaling and config.rope_scaling.mscale != config.rope_scaling.mscale_all_dim:
        yield "rope_scaling", "is supported only with mscale equal to mscale_all_dim"
    if config.has_indexer and config.qk_rope_head_dim > config.index_head_dim:
        yield "qk_rope_head_dim", "must not exceed index_head_dim"
    group_size, rest = divmod(config.n_routed_experts, config.n_group)
    if rest or group_size < 2:
        yield "n_group", "must divide n_routed_experts into groups of at least two"
    if config.topk_group > config.n_group:
        yield "topk_group", "must not exceed n_group"
    if config.num_experts_per_tok > config.topk_group * group_size:
        yield "num_experts_per_tok", "must not exceed the experts in topk_group groups"
