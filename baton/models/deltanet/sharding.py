"""How ranks divide a hybrid model."""

from baton.distributed.sharding_plan import Experts, Heads, Rule, ShardingPlan, swiglu_rules
from baton.models.base import ModelSource
from baton.models.deltanet.config import HybridConfig, read_config, text_section
from baton.models.deltanet.loading import Loader
from baton.models.deltanet.snapshots import channel_split, gated_heads
from baton.models.dense.sharding import decoder_rules
from baton.models.layers.feed_forward import dense_mlp_rules, inner_width
from baton.models.layers.moe import routed_expert_rules
from baton.models.layers.mtp import DRAFTER_IS_OFF
from baton.models.layers.vocabulary import unused_copy


def plan(source: ModelSource) -> ShardingPlan:
    config = read_config(text_section(source.config))
    rules = decoder_rules(config.vocab_size, config.num_attention_heads, config.num_key_value_heads)
    rules += _linear_attention_rules(source, config)
    if config.num_experts:
        rules += routed_expert_rules(source, Experts("num_experts", config.num_experts), config.moe_intermediate_size)
        shared = inner_width(source, "shared_expert_intermediate_size", config.shared_expert_intermediate_size)
        rules += swiglu_rules(r".+\.shared_expert", shared)
    if not all(map(config.has_experts, range(config.num_hidden_layers))):
        rules += dense_mlp_rules(source, config.intermediate_size)
    loader, unused = Loader(source, config), {r"model\.visual\..+": "this family is served for text only"}
    if config.tie_word_embeddings:
        unused |= unused_copy(source, "lm_head", f"{loader.root}.embed_tokens")
    if not loader.loads_mtp:
        unused[r"mtp\..+"] = DRAFTER_IS_OFF
    return ShardingPlan(rules, unused)


def _linear_attention_rules(source: ModelSource, config: HybridConfig) -> list[Rule]:
    heads = config.heads
    values, qkv = gated_heads(source, "linear_num_value_heads", heads.value_count), channel_split(heads).sections
    return [
        Rule(r".+\.(in_proj_([abz]|ba)\..+|A_log|dt_bias)", (values,)),
        Rule(r".+\.(in_proj_qkv|conv1d)\..+", (Heads("linear_num_key_heads", qkv, copied=True),)),
        Rule(r".+\.in_proj_qkvz\..+", (Heads("linear_num_key_heads", (*qkv, qkv[-1]), copied=True),)),
        Rule(r".+\.out_proj\..+", (None, values)),
    ]
