"""How ranks divide GLM-5.3-Flash."""

from baton.distributed.sharding_plan import Rule, ShardingPlan
from baton.models.base import ModelSource
from baton.models.deepseek_v32.sharding import latent_plan
from baton.models.deltanet.snapshots import gated_heads
from baton.models.glm5_next.config import parse_config


def plan(source: ModelSource) -> ShardingPlan:
    config = parse_config(source)
    latent, heads = latent_plan(source, config), gated_heads(source, "linear_num_heads", config.linear_num_heads)
    # Both kinds of attention have an `o_proj`, so these rules name their layers.
    layers = [str(layer) for layer in range(config.num_hidden_layers) if config.is_linear(layer)]
    linear = rf".+\.layers\.({'|'.join(layers)})\.self_attn"
    rules = [
        Rule(rf"{linear}\.(([qkvb]_proj|[fg]_b_proj|[qkv]_conv1d)\..+|A_log|dt_bias)", (heads,)),
        Rule(rf"{linear}\.o_proj\..+", (None, heads)),
    ]
    unused = latent.unused | {r"(model\.)?visual\..+": "this family is served for text only"}
    return ShardingPlan(rules + latent.rules if layers else latent.rules, unused)
