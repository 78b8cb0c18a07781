"""The two rotary tables that all layers share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.tail_rotation import rotation_table
from baton.models.base import ModelSource
from baton.models.deepseek_v41.config import V41Config

_MOST_VERIFIED = 8  # a round of drafts, and the block drafted after it, may run past the last token


@dataclass(frozen=True)
class RotaryTables:
    plain: Tensor  # for window-only layers
    stretched: Tensor  # with YaRN, for everything in a layer that has long-range rows


def rotary_tables(config: V41Config, source: ModelSource) -> RotaryTables:
    length = source.settings.max_length or config.max_position_embeddings
    length = min(length, config.max_position_embeddings) + _MOST_VERIFIED + config.dspark_block_size
    plain = _frequencies(config.rope_theta, config.qk_rope_head_dim)
    return RotaryTables(*(rotation_table(rates.to(source.device), length) for rates in (plain, _yarn(config))))


def _frequencies(theta: float, width: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def _yarn(config: V41Config) -> Tensor:
    scaling, width, theta = config.rope_scaling, config.qk_rope_head_dim, config.compress_rope_theta

    def pair_turning(turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        wavelength = scaling.original_max_position_embeddings / turns
        return width * math.log(wavelength / (2 * math.pi)) / (2 * math.log(theta))

    low = max(math.floor(pair_turning(scaling.beta_fast)), 0)
    high = min(math.ceil(pair_turning(scaling.beta_slow)), width - 1)
    ramp = ((torch.arange(width // 2, dtype=torch.float32) - low) / max(high - low, 0.001)).clamp(0, 1)
    frequencies = _frequencies(theta, width)
    return frequencies * (1 - ramp) + frequencies / scaling.factor * ramp
