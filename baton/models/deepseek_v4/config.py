"""DeepSeek-V4's config.json, typed and checked."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.models.deepseek.config import (
    Count,
    Index,
    Positive,
    Problem,
    StreamConfig,
    convert,
    not_powers_of_two,
    refuse,
)
from baton.models.deepseek_v4.saved_config import with_released_keys
from baton.models.layers.vision import TowerConfig

INDEXED_RATIO = 4  # its groups overlap, and an indexer selects among its rows. Larger ratios attend to all of theirs.
_RATIOS = (0, INDEXED_RATIO, 8, 16, 32, 64, 128)
_OWN_FP8 = {"weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"}


class V4Config(StreamConfig, frozen=True, kw_only=True):
    reads_own_gates: ClassVar[bool] = True

    num_hash_layers: Index
    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None
    vision_n_layers: Index = 0
    vision_max_n_token: Index = 0

    @property
    def draft_stages(self) -> range:
        """DSpark's layers. They are counted from `compress_ratios`, because `num_nextn_predict_layers` may be wrong."""
        return range(self.num_hidden_layers, len(self.compress_ratios) if self.dspark_block_size else 0)


class _VisionKeys(Struct):
    vision_n_layers: Count
    vision_dim: Count
    vision_n_heads: Count
    vision_inter_dim: Count
    vision_patch_size: Count
    vision_downsample_ratio: Count
    vision_max_n_token: Annotated[int, Meta(ge=16)]
    vision_rope_theta: Positive = 10000


def parse_config(config_json: dict[str, Any], tensors: Sequence[str] = ()) -> V4Config:
    config_json = with_released_keys(config_json, tensors)
    config = replace(convert(config_json, V4Config), vision=None)
    refuse(_problems(config))
    return replace(config, vision=_tower(convert(config_json, _VisionKeys))) if config.vision_n_layers else config


def _tower(keys: _VisionKeys) -> TowerConfig:
    if keys.vision_dim % (4 * keys.vision_n_heads):
        refuse([("vision_dim", "must be a multiple of 4 * vision_n_heads")])
    return TowerConfig(
        num_hidden_layers=keys.vision_n_layers,
        hidden_size=keys.vision_dim,
        num_attention_heads=keys.vision_n_heads,
        intermediate_size=keys.vision_inter_dim,
        patch_size=keys.vision_patch_size,
        downsample_ratio=keys.vision_downsample_ratio,
        rope_theta=keys.vision_rope_theta,
    )


def _problems(config: V4Config) -> Iterator[Problem]:
    given = {"expert_dtype": config.expert_dtype} | (config.quantization_config or {})
    for key, value in _OWN_FP8.items():
        if given.get("quant_method") == "fp8" and given.get(key) != value:
            yield "quantization_config", f"has {key} {given.get(key)}; with quant_method fp8, it must be {value}"
    yield from config.problems()
    yield from not_powers_of_two(config, "head_dim", "index_head_dim", "index_n_heads")
    if not set(config.compress_ratios) <= set(_RATIOS):
        yield "compress_ratios", f"may hold only {', '.join(map(str, _RATIOS))}"
    if not any(config.compress_ratios):
        yield "compress_ratios", "must give at least one layer a ratio above 0"
    if config.num_hash_layers > config.num_hidden_layers:
        yield "num_hash_layers", "must not exceed num_hidden_layers"
    targets = config.dspark_target_layer_ids
    ordered = all(earlier < later for earlier, later in pairwise((*targets, config.num_hidden_layers)))
    if config.draft_stages and not (targets and ordered):
        yield "dspark_target_layer_ids", "must increase and stay below num_hidden_layers"
