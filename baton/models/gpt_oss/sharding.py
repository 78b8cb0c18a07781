"""How ranks divide gpt-oss."""

from baton.distributed.sharding_plan import Experts, Rule, ShardingPlan, swiglu_rules
from baton.models.base import ModelSource
from baton.models.dense.sharding import decoder_plan
from baton.models.gpt_oss.config import parse_config
from baton.models.layers.feed_forward import inner_width


def plan(source: ModelSource) -> ShardingPlan:
    config = parse_config(source.config)
    experts = Experts("num_local_experts", config.num_local_experts)
    inner = inner_width(source, "intermediate_size", config.intermediate_size, routed=True)
    # Stacked matrices are stored as [experts, inputs, outputs], but MXFP4 ones as [experts, outputs, inputs].
    rules = [
        Rule(r".+\.experts\.(gate_up_proj(_weight_scale)?|down_proj_(blocks|scales))", (experts, None, inner)),
        Rule(r".+\.experts\.(down_proj(_weight_scale)?|gate_up_proj_(bias|blocks|scales))", (experts, inner)),
        Rule(r".+\.experts\.down_proj_bias", (experts,)),
        *swiglu_rules(r".+\.experts\.\d+", inner, experts),
    ]
    return decoder_plan(source, config, rules)
