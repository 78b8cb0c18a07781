"""Typed reading of config.json, and the keys that V4 and V4.1 share."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.models.layers.vision import TowerConfig

Count = Annotated[int, Meta(gt=0)]
Index = Annotated[int, Meta(ge=0)]
Width = Annotated[int, Meta(gt=0, multiple_of=32)]  # weights and cache rows are scaled in blocks of 32
Positive = Annotated[float, Meta(gt=0)]
Problem = tuple[str, str]  # a key, and what is wrong with it
Parsed = TypeVar("Parsed")


class RopeScaling(Struct, frozen=True):
    factor: Positive
    original_max_position_embeddings: Count
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    rope_type: Literal["yarn"] = "yarn"
    type: Literal["yarn"] = "yarn"  # its older name
    mscale: float = 1
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        if self.attention_factor not in (None, 1) or not self.truncate:
            raise ValueError("attention_factor is supported only as 1, and truncate only as true")


class StreamConfig(Struct, frozen=True, kw_only=True):
    """A model with mHC's residual streams. A key with a literal type admits only the values that are implemented."""

    reads_own_gates: ClassVar[bool]
    normalises_lone_expert: ClassVar[bool] = True  # `norm_topk_prob` also holds when one expert is chosen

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
    mlp_bias: bool = False
    sliding_window: Count
    rope_theta: Positive
    compress_rope_theta: Positive
    rope_scaling: RopeScaling

    compress_ratios: tuple[Index, ...]
    index_n_heads: Count
    index_head_dim: Width
    index_topk: Count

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

    num_nextn_predict_layers: Index = 0
    dspark_block_size: Index = 0
    dspark_noise_token_id: Index = 0
    dspark_target_layer_ids: tuple[Index, ...] = ()
    dspark_markov_rank: Index = 0

    vision: TowerConfig | None = None  # filled in from the file's own keys

    @property
    def draft_stages(self) -> range:
        """DSpark's layers, numbered on from the backbone's."""
        raise NotImplementedError

    def is_draft_stage(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers

    def layer_name(self, layer: int) -> str:
        return f"mtp.{layer - self.num_hidden_layers}" if self.is_draft_stage(layer) else f"layers.{layer}"

    def problems(self) -> Iterator[Problem]:
        for key in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
            if getattr(self, key):
                yield key, "is supported only when false"
        if self.num_attention_heads % self.o_groups:
            yield "o_groups", "must divide num_attention_heads"
        if self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            yield "qk_rope_head_dim", "must not exceed head_dim or index_head_dim"
        if self.num_experts_per_tok > self.n_routed_experts:
            yield "num_experts_per_tok", "must not exceed n_routed_experts"
        if len(self.compress_ratios) < self.num_hidden_layers:
            yield "compress_ratios", f"has {len(self.compress_ratios)} entries for {self.num_hidden_layers} layers"
        if any(self.compress_ratios[self.num_hidden_layers :]):
            yield "compress_ratios", "is supported only as 0 for the draft stages"
        if self.draft_stages and self.dspark_noise_token_id >= self.vocab_size:
            yield "dspark_noise_token_id", "must be below vocab_size"
        if self.draft_stages and not self.dspark_markov_rank:
            yield "dspark_markov_rank", "must be positive"


def convert(config_json: dict[str, Any], kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(config_json, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"config.json: {str(error).replace('`$.', '`')}") from error


def refuse(problems: Iterable[Problem], section: str = "") -> None:
    for key, problem in problems:
        raise CheckpointError(f"config.json: {section}{key} {problem}")


def not_powers_of_two(config: object, *keys: str) -> Iterator[Problem]:
    return ((key, "is supported only as a power of two") for key in keys if getattr(config, key).bit_count() != 1)
