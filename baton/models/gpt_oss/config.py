"""Reads gpt-oss's config.json, and refuses what the model would not honour."""

from typing import Any, ClassVar

from baton.errors import CheckpointError
from baton.models.dense.config import DenseConfig, Size, read_config
from baton.models.dense.rotary import Positive

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(DenseConfig, kw_only=True):
    has_sinks: ClassVar[bool] = True

    num_key_value_heads: Size = 8
    head_dim: Size = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Size = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def with_rotary_defaults(self, raw: dict[str, Any]) -> dict[str, Any]:
        return {"rope_theta": 150_000.0} | raw | {"rope_parameters": raw.get("rope_parameters") or _YARN}


def parse_config(raw: dict[str, Any]) -> GptOssConfig:
    config = read_config(
        {"num_local_experts": raw.get("num_experts")} | raw | {"use_sliding_window": True}, GptOssConfig
    )
    if config.num_experts_per_tok > config.num_local_experts:
        raise CheckpointError("config.json: num_experts_per_tok must not exceed num_local_experts")
    return config
