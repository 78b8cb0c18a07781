"""How ranks divide V3.2, V3 and the models that are made of their layers."""

import re

from baton.distributed.sharding_plan import Experts, Heads, Rule, ShardingPlan, Tokens, swiglu_rules
from baton.models.base import ModelSource
from baton.models.deepseek_v32.config import V32Config, parse_config
from baton.models.deepseek_v32.draft_layer import loads_mtp
from baton.models.layers.feed_forward import dense_mlp_rules, inner_width
from baton.models.layers.moe import routed_expert_rules
from baton.models.layers.mtp import DRAFTER_IS_OFF
from baton.models.layers.vocabulary import unused_copy


def plan(source: ModelSource) -> ShardingPlan:
    return latent_plan(source, parse_config(source.config))


def latent_plan(source: ModelSource, config: V32Config) -> ShardingPlan:
    mtp = config.layer_name(config.num_hidden_layers)
    unused = unused_copy(source, "lm_head", f"{config.root}.embed_tokens") if config.tie_word_embeddings else {}
    if loads_mtp(config, source):
        unused |= unused_copy(source, f"{mtp}.embed_tokens", f"{config.root}.embed_tokens")
        unused |= unused_copy(source, f"{mtp}.shared_head.head", "lm_head")
    elif config.num_nextn_predict_layers:
        unused[rf"{re.escape(mtp)}\..+"] = DRAFTER_IS_OFF
    return ShardingPlan(_rules(source, config), unused)


def _rules(source: ModelSource, config: V32Config) -> list[Rule]:
    heads = Heads.of("num_attention_heads", config.num_attention_heads)
    experts, inner = Experts("n_routed_experts", config.n_routed_experts), config.moe_intermediate_size
    has_dense_layers = not all(map(config.has_experts, range(config.num_hidden_layers)))
    return [
        *routed_expert_rules(source, experts, inner),
        Rule(r".+\.(q|kv)_b_proj\..+", (heads,)),
        Rule(r".+\.o_proj\..+", (None, heads)),
        *swiglu_rules(
            r".+\.shared_experts", inner_width(source, "moe_intermediate_size", config.n_shared_experts * inner)
        ),
        *(dense_mlp_rules(source, config.intermediate_size) if has_dense_layers else ()),
        Rule(r"(.+\.embed_tokens|lm_head|.+\.shared_head\.head)\..+", (Tokens(config.vocab_size),)),
    ]
