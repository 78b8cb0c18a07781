"""Reads a dense model's config.json, and refuses what the model would not honour."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.errors import CheckpointError

T = TypeVar("T")
Size = Annotated[int, Meta(gt=0)]
MAX_HEAD_DIM = 256  # the attention kernels' tiles are sized for this


class DenseConfig(Struct, kw_only=True):
    """Defaults are those of transformers. A 0 is filled in by `read_config`."""

    model_type: Literal["llama", "qwen2", "qwen3"]
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size = 0
    head_dim: Size = 0
    max_position_embeddings: Size = 0
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention"]] | None = None

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2" or self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        return self.model_type != "qwen2" and self.attention_bias

    @property
    def has_head_norms(self) -> bool:
        return self.model_type == "qwen3"


def convert(raw: dict[str, Any], kind: type[T], where: str) -> T:
    """Type-check part of config.json. A null counts as an absent key."""
    try:
        return msgspec.convert({key: value for key, value in raw.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{where}: {str(error).replace('`$.', '`')}") from error


def read_config(raw: dict[str, Any]) -> DenseConfig:
    if raw.get("quantization_config"):
        raise CheckpointError("config.json: quantization_config is set, but dense models need unquantised weights")
    if raw.get("rope_interleaved"):
        raise CheckpointError("config.json: rope_interleaved is not supported")
    config = convert(raw, DenseConfig, "config.json")
    heads = config.num_attention_heads
    config.num_key_value_heads = config.num_key_value_heads or heads
    config.head_dim = config.head_dim or (128 if config.model_type == "qwen3" else config.hidden_size // heads)
    config.max_position_embeddings = config.max_position_embeddings or (2048 if config.model_type == "llama" else 32768)
    if heads % config.num_key_value_heads:
        raise CheckpointError(
            f"config.json: num_key_value_heads ({config.num_key_value_heads}) must divide num_attention_heads ({heads})"
        )
    if config.head_dim % 2 or not 0 < config.head_dim <= MAX_HEAD_DIM:
        raise CheckpointError(f"config.json: head_dim must be even and at most {MAX_HEAD_DIM}, not {config.head_dim}")
    has_window = config.use_sliding_window and raw.get("sliding_window", True) is not None
    if has_window and config.layer_types is None and config.max_window_layers < config.num_hidden_layers:
        raise CheckpointError("config.json: use_sliding_window is not supported")
    return config
