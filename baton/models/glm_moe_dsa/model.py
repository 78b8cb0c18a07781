"""V3.2's decoder, with GLM-5's config."""

from baton.models.base import Model, ModelSource
from baton.models.deepseek_v32.model import V32Model, honoured_settings
from baton.models.glm_moe_dsa.config import parse_config

__all__ = ["build", "honoured_settings"]


def build(source: ModelSource) -> Model:
    return V32Model(parse_config(source.config), source)
