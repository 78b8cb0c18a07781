"""What the engine asks of a model family."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.cache.spec import CacheSpec
from baton.config.schema import ModelConfig
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.weights import Weights


@dataclass(frozen=True)
class ModelSource:
    """Everything a family's constructor is given."""

    folder: Path
    config: dict[str, Any]  # config.json
    weights: Weights
    settings: ModelConfig
    device: torch.device
    dtype: torch.dtype  # float32 also turns activation rounding off


class Model(Protocol):
    cache_spec: CacheSpec
    vocab_size: int
    max_length: int

    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        """Run the batch, write its state to the cache, and return float32 logits [O, vocab_size] for its outputs."""
