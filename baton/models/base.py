"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from baton.cache.spec import CacheSpec
from baton.config.schema import NO_SPECULATION, ModelConfig, SpeculationConfig
from baton.distributed.process_group import ONE_RANK, Ranks
from baton.images import Image
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.loading.weights import Weights
from baton.models.quantization.config import Quantization

Choose = Callable[[Tensor, int], Tensor]  # (float32 logits [S, V], depth) -> int32 tokens [S]


@dataclass(frozen=True)
class ModelSource:
    """Everything a family's constructor is given."""

    folder: Path
    config: dict[str, Any]  # config.json
    weights: Weights
    settings: ModelConfig
    device: torch.device
    dtype: torch.dtype  # float32 also turns activation rounding off
    speculation: SpeculationConfig = NO_SPECULATION
    encoder_only: bool = False  # every token will lie below its replay floor: load and declare only what those need
    ranks: Ranks = ONE_RANK
    host_cache_bytes: int = 0  # host memory that the worker will need besides

    @cached_property
    def quantization(self) -> Quantization:
        return Quantization(self.config, self.weights, self.dtype)


class Drafter(Protocol):
    """A checkpoint's own draft model. What it knows of the context, `Model.forward` has put in the cache."""

    tokens: int  # how many drafts it proposes in one round
    reach: int  # it may write cache rows for this many positions, from the newest token's on

    def draft(self, anchors: Batch, cache: CacheTensors, choose: Choose) -> tuple[Tensor, Tensor | None]:
        """Guess what follows each sequence's newest token, which the model has not run yet.

        `choose(logits, depth)` picks the token for `depth + 1` positions after the anchor. Returns the drafts
        [S, tokens] and, if the model can tell, the chance that each is accepted given that those before it are.
        It runs inside a CUDA graph.
        """


class Model(ABC):
    cache_spec: CacheSpec  # the same under any layout; `forward` gets this rank's share of it
    vocab_size: int
    max_length: int
    drafter: Drafter | None = None
    smallest_image: Image | None = None  # a blank image at position 0, with which warm-up compiles the vision kernels
    waits_for_device: bool = False  # `forward` syncs with the device, which rules out CUDA graphs and overlap

    @abstractmethod
    def forward(self, batch: Batch, cache: CacheTensors) -> Tensor:
        """Run the batch, write its state to the cache, and return float32 logits [O, vocab_size] for its outputs.

        State is addressed by position, and a step may start at any position that the previous one reached. That is all
        there is to rolling back rejected drafts.
        """

    def encode_image(self, image: Image) -> Tensor:
        """[image.length, hidden]: what stands in for the embeddings of its positions."""
        raise NotImplementedError("this model takes no images")
