"""GLM-5's config.json, typed and checked."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from baton.models.deepseek.config import Count, Index, Problem
from baton.models.deepseek_v32.config import V32Config, parse_as

IndexerTypes = tuple[Literal["full", "shared"], ...]


class GlmConfig(V32Config, frozen=True, kw_only=True):
    index_rotates_adjacent_pairs: ClassVar[bool] = True
    layer_lists: ClassVar[tuple[str, ...]] = ("indexer_types", "index_topk_pattern", "mlp_layer_types")

    indexer_rope_interleave: bool = True
    index_n_heads: Count = 32
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Meta(pattern="^[FS]*$")] | IndexerTypes | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    first_k_dense_replace: Index = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None

    def has_indexer(self, layer: int) -> bool:
        if layer == self.num_hidden_layers:  # the MTP layer
            return True
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < self.num_hidden_layers:
            return self.mlp_layer_types[layer] == "sparse"
        return super().has_experts(layer)

    def first_attention_layer(self) -> int:
        return 0

    def problems(self) -> Iterator[Problem]:
        for key in self.layer_lists:
            if 0 < (count := len(getattr(self, key) or ())) < self.num_hidden_layers:
                yield key, f"has {count} entries for {self.num_hidden_layers} layers"
        if not self.has_indexer(self.first_attention_layer()):
            yield "indexer_types", "makes the first layer with attention share a selection that no layer has made"
        if self.qk_rope_head_dim and not self.indexer_rope_interleave:
            yield "indexer_rope_interleave", "is supported only when true"
        yield from super().problems()


def parse_config(config_json: dict[str, Any]) -> GlmConfig:
    return parse_as(GlmConfig, config_json)
