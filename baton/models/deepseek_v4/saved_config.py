"""Turns a config.json that transformers has saved back into DeepSeek's keys."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from baton.models.deepseek.config import Count, Index, Positive, convert, refuse

_DRAFT_STAGE = re.compile(r"mtp\.\d+")


class _MainRope(Struct):
    rope_theta: Positive
    rope_type: Literal["default"] = "default"


class _Ropes(Struct):
    main: _MainRope
    compress: dict[str, Any]


class _Rates(Struct):
    compressed_sparse_attention: Literal[4] = 4
    heavily_compressed_attention: Literal[8, 16, 32, 64, 128] = 128


class _Saved(Struct):
    layer_types: list[Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]]
    mlp_layer_types: list[Literal["hash_moe", "moe"]]
    rope_parameters: _Ropes
    head_dim: Count
    partial_rotary_factor: Positive
    compress_rates: _Rates | None = None
    num_nextn_predict_layers: Index = 0


def with_released_keys(config_json: dict[str, Any], tensors: Sequence[str]) -> dict[str, Any]:
    """transformers drops the draft stages' entries of `compress_ratios`, so those are counted from the `tensors`."""
    if "layer_types" not in config_json:
        return config_json
    saved = convert(config_json, _Saved)
    rates, ropes, hashed = (
        saved.compress_rates or _Rates(),
        saved.rope_parameters,
        saved.mlp_layer_types.count("hash_moe"),
    )
    if "moe" in saved.mlp_layer_types[:hashed]:
        refuse([("mlp_layer_types", "is supported only with every hash_moe layer first")])
    if ropes.compress.get("attention_factor") != 1:  # without it, transformers scales the rotation
        refuse([("rope_parameters.compress.attention_factor", "is supported only as 1")])
    stages = len({stage[0] for stage in map(_DRAFT_STAGE.match, tensors) if stage}) or saved.num_nextn_predict_layers
    return config_json | {
        "compress_ratios": [getattr(rates, kind, 0) for kind in saved.layer_types] + [0] * stages,
        "num_hash_layers": hashed,
        "qk_rope_head_dim": int(saved.head_dim * saved.partial_rotary_factor),
        "rope_theta": ropes.main.rope_theta,
        "compress_rope_theta": ropes.compress.get("rope_theta"),
        "rope_scaling": ropes.compress,
    }
