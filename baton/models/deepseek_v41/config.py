"""DeepSeek-V4.1's config.json, typed and checked."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.models.layers.vision import TowerConfig

Count = Annotated[int, Meta(gt=0)]
Index = Annotated[int, Meta(ge=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=32)]  # weights and cache rows are scaled in blocks of 32
Positive = Annotated[float, Meta(gt=0)]


class RopeScaling(Struct, frozen=True):
    rope_type: Literal["yarn"]
    factor: Positive
    beta_fast: Positive
    beta_slow: Positive
    original_max_position_embeddings: Count


class V41Config(Struct, frozen=True, kw_only=True):
    """The language model's keys. One with a literal type admits only the values that are implemented."""

    vocab_size: Count
    hidden_size: Width
    num_hidden_layers: Count
    max_position_embeddings: Count
    rms_norm_eps: Positive
    tie_word_embeddings: bool = False

    num_attention_heads: Count
    num_key_value_heads: Literal[1] = 1
    head_dim: Width
    qk_rope_head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    q_lora_rank: Width
    o_lora_rank: Width
    o_groups: Count
    attention_bias: bool = False
    sliding_window: Count
    rope_theta: Positive
    compress_rope_theta: Positive
    rope_scaling: RopeScaling

    compress_ratios: tuple[Literal[0, 1, 2], ...]
    kv_source_layer_ids: Annotated[tuple[Index, ...], Meta(min_length=1)]
    index_source_layer_ids: tuple[Index, ...]
    index_n_heads: Count
    index_head_dim: Width
    index_topk: Count
    candidate_source_layer_id: Index
    candidate_topk_blocks: Count
    candidate_block_size: Count

    moe_intermediate_size: Width
    n_routed_experts: Count
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Count
    hidden_act: Literal["silu"] = "silu"
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool
    routed_scaling_factor: Positive
    swiglu_limit: Positive

    hc_mult: Literal[4]
    hc_sinkhorn_iters: Count
    hc_eps: Positive

    engram_layer_ids: tuple[Index, ...]
    engram_num_embeddings: tuple[Count, ...]
    engram_max_ngram_size: Annotated[int, Meta(ge=2)]
    engram_vocab_size: Count
    engram_n_heads: Count
    engram_head_dim: Width
    engram_pad_token_id: Index
    engram_compressed_vocab_size: Count

    num_nextn_predict_layers: Index = 0
    dspark_block_size: Index = 0
    dspark_noise_token_id: Index = 0
    dspark_target_layer_ids: tuple[Index, ...] = ()
    dspark_markov_rank: Index = 0
    dspark_n_routed_experts: Index = 0
    dspark_num_experts_per_tok: Index = 0

    vision: TowerConfig | None = None  # the file's `vision_config`

    @property
    def decoder_start(self) -> int:
        """The first decoder layer: all history is complete once this layer has seen its input."""
        return self.kv_source_layer_ids[-1]

    @property
    def draft_stages(self) -> range:
        """DSpark's layers, numbered on from the backbone's."""
        stages = self.num_nextn_predict_layers if self.dspark_block_size else 0
        return range(self.num_hidden_layers, self.num_hidden_layers + stages)

    def is_draft_stage(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers

    def layer_name(self, layer: int) -> str:
        return f"mtp.{layer - self.num_hidden_layers}" if self.is_draft_stage(layer) else f"layers.{layer}"


class _Quantization(Struct):
    quant_method: Literal["fp8"]
    weight_block_size: tuple[Literal[32], Literal[32]]
    scale_fmt: Literal["ue8m0"]
    expert_dtype: Literal["fp4"]
    activation_scheme: Literal["dynamic"] = "dynamic"
    moe_quant_algo: Literal["NVFP4"] | None = None
    group_size: Literal[16] | None = None


class _QuantizedFile(Struct):
    quantization_config: _Quantization


class _SectionedFile(Struct):
    text_config: V41Config
    vision_config: TowerConfig | None = None


def parse_config(config_json: dict[str, Any]) -> V41Config:
    """The text decoder keeps its keys at the top level; conditional generation has a section for each part."""
    flat = config_json.get("model_type") == "deepseek_v41_text"
    try:
        msgspec.convert(config_json, _QuantizedFile)
        if flat:
            file = _SectionedFile(msgspec.convert(config_json, V41Config))
        else:
            file = msgspec.convert(config_json, _SectionedFile)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {str(error).replace('`$.', '`')}") from error
    config = msgspec.structs.replace(file.text_config, vision=file.vision_config)
    for key, problem in (*_size_problems(config), *_layer_plan_problems(config), *_draft_problems(config)):
        raise CheckpointError(f"config.json: {'' if flat else 'text_config.'}{key} {problem}")
    if config.vision and config.vision.hidden_size % (4 * config.vision.num_attention_heads):
        raise CheckpointError("config.json: vision_config.hidden_size must be a multiple of 4 * num_attention_heads")
    return config


def _size_problems(config: V41Config) -> Iterator[tuple[str, str]]:
    for key in ("tie_word_embeddings", "attention_bias"):
        if getattr(config, key):
            yield key, "is supported only when false"
    if config.num_attention_heads % config.o_groups:
        yield "o_groups", "must divide num_attention_heads"
    if config.qk_rope_head_dim > min(config.head_dim, config.index_head_dim):
        yield "qk_rope_head_dim", "must not exceed head_dim or index_head_dim"
    if config.num_experts_per_tok > config.n_routed_experts:
        yield "num_experts_per_tok", "must not exceed n_routed_experts"
    if config.engram_pad_token_id >= config.vocab_size:
        yield "engram_pad_token_id", "must be below vocab_size"
    if len(config.engram_num_embeddings) != len(config.engram_layer_ids):
        yield "engram_num_embeddings", "needs one entry for each of engram_layer_ids"
    # The newest block of the pool may hold a single row.
    if (config.candidate_topk_blocks - 1) * config.candidate_block_size + 1 < config.index_topk:
        yield "candidate_topk_blocks", "gives a pool that can hold fewer than index_topk rows"


def _draft_problems(config: V41Config) -> Iterator[tuple[str, str]]:
    if not config.draft_stages:
        return
    bounded = (config.decoder_start - 1, *config.dspark_target_layer_ids, config.num_hidden_layers)
    if not config.dspark_target_layer_ids or any(earlier >= later for earlier, later in pairwise(bounded)):
        yield (
            "dspark_target_layer_ids",
            "must increase, from the last of kv_source_layer_ids to below num_hidden_layers",
        )
    if any(config.compress_ratios[config.num_hidden_layers :]):
        yield "compress_ratios", "is supported only as 0 for the draft stages"
    if config.dspark_noise_token_id >= config.vocab_size:
        yield "dspark_noise_token_id", "must be below vocab_size"
    if not 0 < config.dspark_num_experts_per_tok <= config.dspark_n_routed_experts:
        yield "dspark_num_experts_per_tok", "must be from 1 to dspark_n_routed_experts"
    if not config.dspark_markov_rank:
        yield "dspark_markov_rank", "must be positive"


def _layer_plan_problems(config: V41Config) -> Iterator[tuple[str, str]]:
    layers, ratios = config.num_hidden_layers, config.compress_ratios
    for key in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
        ids = getattr(config, key)
        if any(earlier >= later for earlier, later in pairwise((*ids, layers))):
            yield key, "must increase and stay below num_hidden_layers"
            return
    if len(ratios) < layers:
        yield "compress_ratios", f"has {len(ratios)} entries for {layers} layers"
        return
    if not set(config.kv_source_layer_ids) <= set(config.index_source_layer_ids):
        yield "index_source_layer_ids", "must include every one of kv_source_layer_ids"
    if any(ratios[layer] == 0 for layer in config.index_source_layer_ids):
        yield "index_source_layer_ids", "names a layer whose compress_ratios entry is 0"
    source_ratio = 0
    for layer, ratio in enumerate(ratios[:layers]):
        if layer in config.kv_source_layer_ids:
            source_ratio = ratio
        if ratio not in (0, source_ratio):
            yield (
                "compress_ratios",
                f"gives layer {layer} ratio {ratio}, unlike the last of kv_source_layer_ids before it",
            )
    if config.candidate_source_layer_id != config.decoder_start:
        yield "candidate_source_layer_id", "is supported only as the last of kv_source_layer_ids"
    if any(layer > config.decoder_start for layer in config.engram_layer_ids):
        yield "engram_layer_ids", "is supported only up to the last of kv_source_layer_ids"
