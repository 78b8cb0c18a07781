"""Reads a hybrid model's config.json, and refuses what the model would not honour."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.kernels.deltanet import Heads
from baton.kernels.deltanet.convolution.operands import MAX_TAPS
from baton.models.dense.config import MAX_HEAD_DIM, Size, convert

Count = Annotated[int, Meta(ge=0)]
StateWidth = Literal[16, 32, 64, 128]  # the delta rule's tiles are sized for these


class HybridConfig(Struct, kw_only=True):
    """Defaults are those that transformers gives all three model types."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(gt=0, le=MAX_HEAD_DIM, multiple_of=2)] = 256
    max_position_embeddings: Size = 32768
    rms_norm_eps: Annotated[float, Meta(ge=0)] = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    attn_output_gate: bool = True
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=MAX_TAPS)] = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: StateWidth = 128
    linear_value_head_dim: StateWidth = 128
    intermediate_size: Count = 0
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()
    mtp_num_hidden_layers: Count = 0
    mtp_use_dedicated_embeddings: bool = False

    @property
    def is_next(self) -> bool:
        return self.model_type == "qwen3_next"

    @property
    def heads(self) -> Heads:
        counts = self.linear_num_key_heads, self.linear_num_value_heads
        return Heads(*counts, self.linear_key_head_dim, self.linear_value_head_dim)

    def has_experts(self, layer: int) -> bool:
        skipped = self.is_next and (layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step > 0)
        return self.num_experts > 0 and not skipped


def text_section(raw: dict[str, Any]) -> dict[str, Any]:
    """The language model's keys, whether or not a vision tower's lie beside them."""
    text = raw.get("text_config") or raw
    if not isinstance(text, dict):
        raise CheckpointError("config.json: text_config must be an object")
    outer = {key: raw.get(key) for key in ("model_type", "tie_word_embeddings")}
    given = {key: value for part in (text, outer) for key, value in part.items() if value is not None}
    return {"partial_rotary_factor": 0.25} | given


def read_config(text: dict[str, Any]) -> HybridConfig:
    config = convert(text, HybridConfig, "config.json")
    layers, interval = config.num_hidden_layers, config.full_attention_interval
    config.layer_types = config.layer_types or tuple(
        "linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)
    )
    has_plain_layer = not all(map(config.has_experts, range(layers)))
    faults = {
        "attention_bias is not supported": config.attention_bias,
        "attn_output_gate must be true": not config.attn_output_gate,
        "mtp_use_dedicated_embeddings is not supported": config.mtp_use_dedicated_embeddings,
        f"layer_types must have {layers} entries": len(config.layer_types) != layers,
        "layer_types must have both linear_attention and full_attention": len(set(config.layer_types)) < 2,
        "num_key_value_heads must divide num_attention_heads": config.num_attention_heads % config.num_key_value_heads,
        "linear_num_key_heads must divide linear_num_value_heads": config.heads.value_count % config.heads.key_count,
        "intermediate_size is needed for layers without experts": has_plain_layer and not config.intermediate_size,
        "num_experts_per_tok must be from 1 to num_experts": config.num_experts
        and not 1 <= config.num_experts_per_tok <= config.num_experts,
    }
    for fault, found in faults.items():
        if found:
            raise CheckpointError(f"config.json: {fault}")
    return config
