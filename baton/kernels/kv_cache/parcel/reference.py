"""The reference in plain torch, which also serves on a CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.kernels.kv_cache.parcel.operands import ROW_KEY_STREAM, BlockLayout, parcel_rows
from baton.kernels.splitmix import splitmix_torch

_REFERENCE_CHUNK_WORDS = 1 << 17  # widened to int64, this stays in a CPU's cache


def pack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = parcel_rows(layout, blocks, parcel)
    for in_arena, in_parcel in _run_views(layout, rows):
        in_parcel.copy_(in_arena.index_select(0, blocks))
    return _checksum(layout, rows)


def unpack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = parcel_rows(layout, blocks, parcel)
    for in_arena, in_parcel in _run_views(layout, rows):
        in_arena.index_copy_(0, blocks.long(), in_parcel)
    return _checksum(layout, rows)


def _run_views(layout: BlockLayout, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each run as [blocks, pieces, words]: of at least all blocks in the arena, and of those in the parcel."""
    for offset, stride, column, size, width, pitch, _ in layout.runs:
        reach = (size // width - 1) * pitch + width
        in_arena = layout.words[offset:].unfold(0, reach, stride).unfold(1, width, pitch)
        yield in_arena, rows[:, column : column + size].unflatten(1, (-1, width))


def _checksum(layout: BlockLayout, rows: Tensor) -> Tensor:
    keys = torch.zeros_like(layout.column_keys)
    for run in layout.runs:
        keys[run.column : run.column + run.size] = run.weight
    keys *= layout.column_keys
    chunks = rows.split(max(1, _REFERENCE_CHUNK_WORDS // rows.shape[1]))
    row_sums = torch.cat([chunk.long().mul_(keys).sum(1) for chunk in chunks])
    row_keys = splitmix_torch(ROW_KEY_STREAM, torch.arange(len(rows), device=rows.device)) | 1
    return torch.sum(row_sums * row_keys, 0, keepdim=True)
