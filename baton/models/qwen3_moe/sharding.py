"""How ranks divide Qwen3-MoE."""

from baton.distributed.sharding_plan import Experts, ShardingPlan
from baton.models.base import ModelSource
from baton.models.dense.sharding import decoder_plan
from baton.models.layers.feed_forward import dense_mlp_rules
from baton.models.layers.moe import routed_expert_rules
from baton.models.qwen3_moe.config import parse_config


def plan(source: ModelSource) -> ShardingPlan:
    config, rules = parse_config(source.config), []
    with_experts = [config.has_experts(layer) for layer in range(config.num_hidden_layers)]
    if any(with_experts):
        rules += routed_expert_rules(source, Experts("num_experts", config.num_experts), config.moe_intermediate_size)
    if not all(with_experts):
        rules += dense_mlp_rules(source, config.intermediate_size)
    return decoder_plan(source, config, rules)
