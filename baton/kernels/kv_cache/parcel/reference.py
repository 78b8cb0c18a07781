"""The reference in plain torch, which also serves on a CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.kernels.kv_cache.parcel.operands import ROW_KEY_STREAM, BlockLayout, parcel_rows
from baton.kernels.splitmix import splitmix_torch

_REFERENCE_CHUNK_WORDS = 1 << 17  # widened to int64, this stays in a CPU's cache


def pack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = parcel_rows(layout, blocks, parcel)
    for field, columns in _field_views(layout, rows):
        columns.copy_(field.index_select(0, blocks))
    return _checksum(layout, rows)


def unpack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = parcel_rows(layout, blocks, parcel)
    for field, columns in _field_views(layout, rows):
        field.index_copy_(0, blocks.long(), columns)
    return _checksum(layout, rows)


def _field_views(layout: BlockLayout, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each field as [at least all blocks, words] in the arena, with its columns of the parcel."""
    columns = rows.split([size for _, size in layout.fields], dim=1)
    for (offset, size), part in zip(layout.fields, columns, strict=True):
        yield layout.words[offset:].unfold(0, size, size), part


def _checksum(layout: BlockLayout, rows: Tensor) -> Tensor:
    chunks = rows.split(max(1, _REFERENCE_CHUNK_WORDS // rows.shape[1]))
    row_sums = torch.cat([chunk.long().mul_(layout.column_keys).sum(1) for chunk in chunks])
    row_keys = splitmix_torch(ROW_KEY_STREAM, torch.arange(len(rows), device=rows.device)) | 1
    return torch.sum(row_sums * row_keys, 0, keepdim=True)
