"""The types and constants that the reference and the kernels share."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.splitmix import splitmix_torch

ROW_KEY_STREAM = 1
_COLUMN_KEY_STREAM = 2
WORDS_PER_TILE = 256
TILE_ENTRIES = 8


class Run(NamedTuple):
    """Bytes of each block that lie together in a parcel, and in pieces at even steps in the arena."""

    offset: int  # in the arena, of block 0's
    stride: int  # between blocks
    column: int  # in a parcel's block
    size: int
    width: int  # of a piece
    pitch: int  # between pieces
    weight: int = 1  # multiplies its part of the checksum


class BlockLayout:
    """Where a group's blocks lie in its uint8 arena. Build it once.

    The runs may leave out some of a parcel's `block_bytes`, which are then not touched.
    """

    def __init__(self, arena: Tensor, runs: Sequence[Run], block_bytes: int) -> None:
        sizes = [block_bytes, *(size for run in runs for size in run[:-1])]
        if uneven := next((size for size in sizes if size % 4), 0):
            raise ValueError(f"offsets and sizes must be multiples of 4 bytes, not {uneven}")
        self.words, self.block_bytes = arena.view(torch.int32), block_bytes
        self.runs = [Run._make([*(size // 4 for size in run[:-1]), run.weight]) for run in runs]
        self.vector_words = 1 if any(size % 16 for size in sizes) else 4
        self.has_gaps = any(run.width < run.pitch for run in runs)
        tiles = [(*run, start) for run in self.runs for start in range(0, run.size, WORDS_PER_TILE)]
        self.tiles = torch.tensor(tiles, dtype=torch.int64, device=arena.device)  # a run in words, and a start in it
        self.column_keys = _column_keys(block_bytes // 4, arena.device)


@functools.cache
def _column_keys(words: int, device: torch.device) -> Tensor:
    return splitmix_torch(_COLUMN_KEY_STREAM, torch.arange(words, device=device)) | 1


def parcel_rows(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    if len(parcel) != len(blocks) * layout.block_bytes:
        raise ValueError(f"a parcel of {len(parcel)} bytes is not {len(blocks)} blocks of {layout.block_bytes}")
    return parcel.view(torch.int32).view(len(blocks), layout.block_bytes // 4)
