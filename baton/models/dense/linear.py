"""Unquantised projections."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.distributed.shards import Shard
from baton.models.base import ModelSource
from baton.models.layers import onednn


def read_matrix(source: ModelSource, name: str, outputs: int, inputs: int, shard: Shard | None = None) -> Tensor:
    return source.weights.read(f"{name}.weight", (outputs, inputs), source.dtype, std=inputs**-0.5, shard=shard)


def _read_bias(source: ModelSource, name: str, outputs: int, shard: Shard | None = None) -> Tensor:
    return source.weights.read(f"{name}.bias", (outputs,), source.dtype, std=0.1, shard=shard)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias
        self._prepacked = onednn.takes(weight)
        if self._prepacked:
            self._weight = onednn.prepack(weight)

    @classmethod
    def load_rows(
        cls, source: ModelSource, prefix: str, inputs: int, outputs: dict[str, tuple[int, range]], *, bias: bool = False
    ) -> "Linear":
        """Projections of one input, stacked so that one product serves them all.

        `outputs` maps names to their widths, and the rows of them to hold.
        """
        parts = [(f"{prefix}.{name}", width, {0: [rows]}) for name, (width, rows) in outputs.items()]
        weight = torch.cat([read_matrix(source, name, width, inputs, shard) for name, width, shard in parts])
        return cls(weight, torch.cat([_read_bias(source, *part) for part in parts]) if bias else None)

    @classmethod
    def load_columns(
        cls, source: ModelSource, name: str, outputs: int, inputs: int, columns: range, *, bias: bool = False
    ) -> "Linear":
        """One term of a product that the ranks sum. The term of the first columns has the bias."""
        offset = _read_bias(source, name, outputs) if bias else None
        return cls(read_matrix(source, name, outputs, inputs, {1: [columns]}), None if columns.start else offset)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._prepacked:
            return onednn.linear(hidden, self._weight, self._bias)
        return F.linear(hidden, self._weight, self._bias)
