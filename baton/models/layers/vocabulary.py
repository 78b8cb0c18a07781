"""A matrix with a row for each token, which the ranks split: the embedding, the output head, or both."""

import logging
import re

from torch import Tensor
from torch.nn.functional import pad

from baton.distributed.shards import vocabulary_range
from baton.kernels.gemm.dense import DenseMatrix, dense_linear
from baton.models.base import ModelSource

logger = logging.getLogger(__name__)


class Vocabulary:
    def __init__(self, source: ModelSource, name: str, size: int, width: int, *, std: float | None = None) -> None:
        self._process_group, self._size = source.ranks.tensor, size
        own = vocabulary_range(size, self._process_group)
        rows = source.quantization.read_floats(name, size, width, rows=own, std=std)
        missing = -(-size // self._process_group.size) - len(own)
        self._first, self._rows = own.start, pad(rows, (0, 0, 0, missing)) if missing else rows

    def embed(self, tokens: Tensor) -> Tensor:
        if not self._process_group.communicates:
            return self._rows.index_select(0, tokens)
        wanted = tokens - self._first
        held = wanted.clamp(0, len(self._rows) - 1)
        return self._process_group.all_reduce(
            self._rows.index_select(0, held).masked_fill_((held != wanted)[:, None], 0)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 [O, size], the same on every rank."""
        own = dense_linear(hidden, DenseMatrix(self._rows), float32=True)  # rounded to bfloat16, logits would often tie
        if not self._process_group.communicates:
            return own
        return self._process_group.all_gather(own).transpose(0, 1).flatten(1)[:, : self._size].contiguous()


def load_embedding_and_head(
    source: ModelSource, embedding_name: str, size: int, width: int, *, tied: bool, std: float | None = None
) -> tuple[Vocabulary, Vocabulary]:
    """A config that ties the two is overruled by a stored `lm_head` that differs, as it is in transformers.

    `std` is that of a random embedding that is not also the head.
    """
    if tied and source.weights.lacks(f"{embedding_name}.weight") and not source.weights.lacks("lm_head.weight"):
        embedding_name = "lm_head"  # safetensors keeps either name of a shared tensor
    embedding = Vocabulary(source, embedding_name, size, width, std=None if tied else std)
    if tied and not has_own_values(source, "lm_head", embedding_name):
        return embedding, embedding
    if tied:
        logger.warning("config.json sets tie_word_embeddings, but the stored lm_head differs; using the stored one")
    return embedding, Vocabulary(source, "lm_head", size, width)


def has_own_values(source: ModelSource, name: str, original: str) -> bool:
    """Whether the matrix `name` is stored, and either quantised or no exact copy of `original`."""
    is_quantized = any(each.startswith(f"{name}.") and each != f"{name}.weight" for each in source.weights.names())
    return is_quantized or source.weights.differs(f"{name}.weight", f"{original}.weight")


def unused_copy(source: ModelSource, name: str, original: str) -> dict[str, str]:
    """The entry of `ShardingPlan.unused` for the matrix `name`, unless it differs from `original`."""
    if has_own_values(source, name, original):
        return {}
    return {re.escape(f"{name}.weight"): f"it is an exact copy of {original}.weight"}
