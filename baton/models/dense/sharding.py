"""How ranks divide a dense model."""

from baton.distributed.sharding_plan import Heads, Rule, ShardingPlan, Tokens
from baton.models.base import ModelSource
from baton.models.dense.config import DenseConfig, read_config
from baton.models.layers.feed_forward import dense_mlp_rules
from baton.models.layers.vocabulary import unused_copy


def plan(source: ModelSource) -> ShardingPlan:
    config = read_config(source.config, DenseConfig)
    return decoder_plan(source, config, dense_mlp_rules(source, config.intermediate_size))


def decoder_plan(source: ModelSource, config: DenseConfig, mlp_rules: list[Rule]) -> ShardingPlan:
    unused = {r".+\.rotary_emb\.inv_freq": "rotary frequencies are computed from config.json"}
    if config.tie_word_embeddings:
        unused |= unused_copy(source, "lm_head", "model.embed_tokens")
    rules = decoder_rules(config.vocab_size, config.num_attention_heads, config.num_key_value_heads)
    return ShardingPlan(rules + mlp_rules, unused)


def decoder_rules(vocabulary: int, heads: int, kv_heads: int) -> list[Rule]:
    """For the embedding, the head and grouped-query attention."""
    queries = Heads.of("num_attention_heads", heads)
    return [
        Rule(r"(.+\.embed_tokens|lm_head)\..+", (Tokens(vocabulary),)),
        Rule(r".+\.(q_proj\..+|sinks)", (queries,)),
        Rule(r".+\.[kv]_proj\..+", (Heads.of("num_key_value_heads", kv_heads, copied=True),)),
        Rule(r".+\.o_proj\..+", (None, queries)),
    ]
