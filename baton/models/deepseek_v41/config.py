"""DeepSeek-V4.1's config.json, typed and checked."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.models.deepseek.config import Count, Index, StreamConfig, Width, convert, refuse
from baton.models.layers.vision import TowerConfig


class V41Config(StreamConfig, frozen=True, kw_only=True):
    reads_own_gates: ClassVar[bool] = False
    normalises_lone_expert: ClassVar[bool] = False

    compress_ratios: tuple[Literal[0, 1, 2], ...]
    kv_source_layer_ids: Annotated[tuple[Index, ...], Meta(min_length=1)]
    index_source_layer_ids: tuple[Index, ...]
    candidate_source_layer_id: Index
    candidate_topk_blocks: Count
    candidate_block_size: Count

    engram_layer_ids: tuple[Index, ...]
    engram_num_embeddings: tuple[Count, ...]
    engram_max_ngram_size: Annotated[int, Meta(ge=2)]
    engram_vocab_size: Count
    engram_n_heads: Count
    engram_head_dim: Width
    engram_pad_token_id: Index
    engram_compressed_vocab_size: Count

    dspark_n_routed_experts: Index = 0
    dspark_num_experts_per_tok: Index = 0

    @property
    def decoder_start(self) -> int:
        """The first decoder layer: all history is complete once this layer has seen its input."""
        return self.kv_source_layer_ids[-1]

    @property
    def draft_stages(self) -> range:
        stages = self.num_nextn_predict_layers if self.dspark_block_size else 0
        return range(self.num_hidden_layers, self.num_hidden_layers + stages)


class _Quantization(Struct):
    quant_method: Literal["fp8"]
    weight_block_size: tuple[Literal[32], Literal[32]]
    scale_fmt: Literal["ue8m0"]
    expert_dtype: Literal["fp4"]
    activation_scheme: Literal["dynamic"] = "dynamic"
    moe_quant_algo: Literal["NVFP4"] | None = None
    group_size: Literal[16] | None = None


class _AnyQuantizedFile(Struct):
    quantization_config: dict[str, Any]


class _QuantizedFile(Struct):
    quantization_config: _Quantization


class _SectionedFile(Struct):
    text_config: V41Config
    vision_config: TowerConfig | None = None


def parse_config(config_json: dict[str, Any]) -> V41Config:
    """The text decoder keeps its keys at the top level; conditional generation has a section for each part."""
    flat = config_json.get("model_type") == "deepseek_v41_text"
    if convert(config_json, _AnyQuantizedFile).quantization_config.get("quant_method") == "fp8":
        convert(config_json, _QuantizedFile)
    file = _SectionedFile(convert(config_json, V41Config)) if flat else convert(config_json, _SectionedFile)
    config = msgspec.structs.replace(file.text_config, vision=file.vision_config)
    for problems in (V41Config.problems, _size_problems, _layer_plan_problems, _draft_problems):
        refuse(problems(config), "" if flat else "text_config.")
    if config.vision and config.vision.hidden_size % (4 * config.vision.num_attention_heads):
        raise CheckpointError("config.json: vision_config.hidden_size must be a multiple of 4 * num_attention_heads")
    return config


def _size_problems(config: V41Config) -> Iterator[tuple[str, str]]:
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
    if not 0 < config.dspark_num_experts_per_tok <= config.dspark_n_routed_experts:
        yield "dspark_num_experts_per_tok", "must be from 1 to dspark_n_routed_experts"


def _layer_plan_problems(config: V41Config) -> Iterator[tuple[str, str]]:
    layers, ratios = config.num_hidden_layers, config.compress_ratios
    for key in ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"):
        ids = getattr(config, key)
        if any(earlier >= later for earlier, later in pairwise((*ids, layers))):
            yield key, "must increase and stay below num_hidden_layers"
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
