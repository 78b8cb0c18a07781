"""Reads a dense model's config.json, and refuses what the model would not honour."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.errors import CheckpointError

T = TypeVar("T")
Config = TypeVar("Config", bound="DenseConfig")
Size = Annotated[int, Meta(gt=0)]
MAX_HEAD_DIM = 256  # the attention kernels' tiles are sized for this


class DenseConfig(Struct, kw_only=True):
    """Defaults are those of transformers. A 0 is filled in by `read_config`."""

    has_sinks: ClassVar[bool] = False

    model_type: str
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
    sliding_window: Size = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2" or self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        return self.model_type != "qwen2" and self.attention_bias

    @property
    def has_head_norms(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    def window(self, layer: int) -> int:
        """How many positions the layer's queries see, or 0 for all."""
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)
        return self.sliding_window * (slides and self.use_sliding_window and self.model_type != "llama")

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def with_rotary_defaults(self, raw: dict[str, Any]) -> dict[str, Any]:
        """config.json, with the rotary keys that this family fills in."""
        return raw


def convert(raw: dict[str, Any], kind: type[T], where: str) -> T:
    """Type-check part of config.json. A null counts as an absent key."""
    try:
        return msgspec.convert({key: value for key, value in raw.items() if value is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{where}: {str(error).replace('`$.', '`')}") from error


def read_config(raw: dict[str, Any], kind: type[Config]) -> Config:
    if raw.get("rope_interleaved"):
        raise CheckpointError("config.json: rope_interleaved is not supported")
    config = convert(raw, kind, "config.json")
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
    if config.layer_types and len(config.layer_types) != config.num_hidden_layers:
        raise CheckpointError(f"config.json: layer_types must have {config.num_hidden_layers} entries")
    config.use_sliding_window &= raw.get("sliding_window", True) is not None
    if "sliding_attention" in (config.layer_types or ()) and not any(
        map(config.window, range(config.num_hidden_layers))
    ):
        raise CheckpointError("config.json: layer_types has sliding_attention, but the model has no sliding window")
    return config
