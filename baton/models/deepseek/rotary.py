"""The rotary tables that all of a model's layers share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.kv_cache.tail_rotation import rotation_table
from baton.models.base import ModelSource
from baton.models.deepseek.config import RopeScaling, StreamConfig
from baton.models.layers.rotary_frequencies import rotary_frequencies

# Spare positions: a round of drafts, and the block drafted after it, may run past the maximum length.
_MOST_VERIFIED = 8


@dataclass(frozen=True)
class RotaryTables:
    plain: Tensor  # for window-only layers
    stretched: Tensor  # with YaRN, for everything in a layer that has long-range rows


def rotary_tables(config: StreamConfig, source: ModelSource) -> RotaryTables:
    sizes = config.qk_rope_head_dim, config.max_position_embeddings, config.dspark_block_size
    return RotaryTables(
        rotary_table(source, config.rope_theta, None, *sizes),
        rotary_table(source, config.compress_rope_theta, config.rope_scaling, *sizes),
    )


def rotary_table(
    source: ModelSource, theta: float, scaling: RopeScaling | None, width: int, limit: int, draft_block: int = 0
) -> Tensor:
    length = min(source.settings.max_length or limit, limit) + _MOST_VERIFIED + draft_block
    rates = rotary_frequencies(theta, width) if scaling is None else _yarn(theta, scaling, width)
    return rotation_table(rates.to(source.device), length)


def _yarn(theta: float, scaling: RopeScaling, width: int) -> Tensor:
    def pair_turning(turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        wavelength = scaling.original_max_position_embeddings / turns
        return width * math.log(wavelength / (2 * math.pi)) / (2 * math.log(theta))

    low = max(math.floor(pair_turning(scaling.beta_fast)), 0)
    high = min(math.ceil(pair_turning(scaling.beta_slow)), width - 1)
    ramp = ((torch.arange(width // 2, dtype=torch.float32) - low) / max(high - low, 0.001)).clamp(0, 1)
    frequencies = rotary_frequencies(theta, width)
    return frequencies * (1 - ramp) + frequencies / scaling.factor * ramp
