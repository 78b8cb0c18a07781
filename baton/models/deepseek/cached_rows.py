"""Rows of a declared format in the cache, and the block tables that lead to them."""

from dataclasses import dataclass

import torch

from baton.cache.spec import Field
from baton.errors import ConfigError
from baton.kernels.kv_cache.row_formats import RowFormat, Rows
from baton.kernels.kv_cache.slot_lists import Pages
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors


@dataclass(frozen=True)
class CachedRows:
    """One layer's rows of one kind: a field of values and, if they are packed, a field of scales."""

    name: str
    width: int
    format: RowFormat | None
    tokens_per_row: int = 1

    def fields(self, float_dtype: torch.dtype) -> list[Field]:
        if self.format is None:
            return [Field(self.name, (self.width,), str(float_dtype).removeprefix("torch."), self.tokens_per_row)]
        if self.width % self.format.block or self.width <= self.format.tail:
            raise ConfigError(f"model.kv_cache: {self.name} has too few channels ({self.width}) for native rows")
        return [
            Field(self.name, (self.format.value_bytes(self.width),), "uint8", self.tokens_per_row),
            Field(f"{self.name}.scales", (self.format.scale_bytes(self.width),), "uint8", self.tokens_per_row),
        ]

    def rows(self, cache: CacheTensors) -> Rows:
        scales = cache[f"{self.name}.scales"].flatten(0, 1) if self.format else None
        return Rows(cache[self.name].flatten(0, 1), scales, self.format)


def pages(batch: Batch, cache: CacheTensors, group: str, tokens_per_row: int = 1) -> Pages:
    return Pages(batch.block_tables[group], batch.rows, batch.positions, cache.spec.block_tokens // tokens_per_row)


def if_native(source: ModelSource, row_format: RowFormat | None) -> RowFormat | None:
    return row_format if source.settings.kv_cache == "native" else None


def plain_dtype(source: ModelSource) -> torch.dtype:
    """The dtype of cached rows that are not quantised."""
    return torch.bfloat16 if source.settings.kv_cache == "native" else source.dtype
