"""How ranks divide V4."""

from baton.distributed.sharding_plan import ShardingPlan
from baton.models.base import ModelSource
from baton.models.deepseek.dspark import draft_count
from baton.models.deepseek.sharding import stream_rules, unused_tensors
from baton.models.deepseek_v4.config import parse_config
from baton.models.deepseek_v4.draft_layer import loads_mtp


def plan(source: ModelSource) -> ShardingPlan:
    config = parse_config(source.config, source.weights.names())
    biases = (rf"layers\.{layer}\.ffn\.gate\.bias" for layer in range(config.num_hash_layers))
    unused = dict.fromkeys(biases, "its layer routes text by a table of token ids")
    drafts = draft_count(config, source) > 0 or loads_mtp(config, source)
    return ShardingPlan(stream_rules(source, config), unused | unused_tensors(config, drafts=drafts))
