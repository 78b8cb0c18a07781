"""Quantised experts that share their tensors, as ModelOpt saves gpt-oss's and transformers saves FP8 ones."""

import math

import torch
from torch import Tensor

from baton.distributed.shards import Shard
from baton.models.loading.weights import Weights

_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}  # any other follows an underscore


class ExpertView:
    """Shows a format's reader the `index`th held expert, under the names that a matrix of its own would have."""

    def __init__(self, weights: Weights, held: range, count: int, *, transposed: bool) -> None:
        self._weights, self._held, self._count, self._transposed = weights, held, count, transposed
        self._stacks: dict[str, Tensor] = {}
        self.index = 0

    def lacks(self, name: str) -> bool:
        return self._weights.lacks(_stored_name(name))

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *, shard: Shard | None = None, **random: float
    ) -> Tensor:
        stored = _stored_name(name)
        if math.prod(shape) == 1 and "_weight_scale" in stored:  # ModelOpt's, which serves every expert
            return self._weights.read(stored, shape, dtype)
        if stored not in self._stacks:
            axes = (2, 1) if self._transposed else (1, 2)
            own: Shard = {0: [self._held], **{axes[axis]: runs for axis, runs in (shard or {}).items()}}
            whole = self._count, *(shape[::-1] if self._transposed else shape)
            self._stacks[stored] = self._weights.read(stored, whole, dtype, shard=own)
        matrix = self._stacks[stored][self.index]
        return matrix.T.contiguous() if self._transposed else matrix


def _stored_name(name: str) -> str:
    matrix, _, tensor = name.rpartition(".")
    return matrix + _SUFFIXES.get(tensor, f"_{tensor}")
