"""How ranks divide GLM-5."""

from baton.distributed.sharding_plan import ShardingPlan
from baton.models.base import ModelSource
from baton.models.deepseek_v32.sharding import latent_plan
from baton.models.glm_moe_dsa.config import parse_config


def plan(source: ModelSource) -> ShardingPlan:
    return latent_plan(source, parse_config(source.config))
