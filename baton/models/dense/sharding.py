"""How ranks divide a dense model."""

from baton.distributed.sharding_plan import Heads, Rule, ShardingPlan, Tokens, swiglu_rules
from baton.models.base import ModelSource
from baton.models.dense.config import read_config
from baton.models.layers.feed_forward import inner_width
from baton.models.layers.vocabulary import unused_copy


def plan(source: ModelSource) -> ShardingPlan:
    config = read_config(source.config)
    unused = {r".+\.rotary_emb\.inv_freq": "rotary frequencies are computed from config.json"}
    if config.tie_word_embeddings:
        unused |= unused_copy(source, "lm_head", "model.embed_tokens")
    rules = decoder_rules(config.vocab_size, config.num_attention_heads, config.num_key_value_heads)
    inner = inner_width(source, "intermediate_size", config.intermediate_size)
    return ShardingPlan(rules + swiglu_rules(r".+\.mlp", inner), unused)


def decoder_rules(vocabulary: int, heads: int, kv_heads: int) -> list[Rule]:
    """For the embedding, the head and grouped-query attention."""
    queries = Heads.of("num_attention_heads", heads)
    return [
        Rule(r"(.+\.embed_tokens|lm_head)\.weight", (Tokens(vocabulary),)),
        Rule(r".+\.q_proj\..+", (queries,)),
        Rule(r".+\.[kv]_proj\..+", (Heads.of("num_key_value_heads", kv_heads, copied=True),)),
        Rule(r".+\.o_proj\.weight", (None, queries)),
    ]
