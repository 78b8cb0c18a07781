"""Reads Qwen3-MoE's config.json, and refuses what the model would not honour."""

from typing import Annotated, Any

from msgspec import Meta

from baton.errors import CheckpointError
from baton.models.dense.config import DenseConfig, Size, read_config


class Qwen3MoeConfig(DenseConfig, kw_only=True):
    intermediate_size: Size = 6144
    num_key_value_heads: Size = 4
    num_experts: Annotated[int, Meta(ge=0)] = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def has_experts(self, layer: int) -> bool:
        return (
            self.num_experts > 0 and layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0
        )

    def window(self, layer: int) -> int:
        """All layers slide, or none: `max_window_layers` has no effect."""
        return self.sliding_window * self.use_sliding_window


def parse_config(raw: dict[str, Any]) -> Qwen3MoeConfig:
    # Releases say `num_experts`, and transformers saves `num_local_experts`.
    config = read_config({"num_experts": raw.get("num_local_experts")} | raw, Qwen3MoeConfig)
    if 0 < config.num_experts < config.num_experts_per_tok:
        raise CheckpointError("config.json: num_experts_per_tok must not exceed num_experts")
    return config
