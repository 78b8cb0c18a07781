"""The types and constants that the reference and the kernels share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.kernels.splitmix import splitmix_torch

ROW_KEY_STREAM = 1
_COLUMN_KEY_STREAM = 2
WORDS_PER_TILE = 256


class BlockLayout:
    """Where a group's blocks lie in its uint8 arena. Build it once, and pass it to `pack` and `unpack`.

    `fields` holds each field's (offset in the arena, bytes per block), all multiples of 4.
    """

    def __init__(self, arena: Tensor, fields: Sequence[tuple[int, int]]) -> None:
        if any(offset % 4 or size % 4 for offset, size in fields):
            raise ValueError(f"field offsets and sizes must be multiples of 4 bytes, not {list(fields)}")
        self.words = arena.view(torch.int32)
        self.fields = [(offset // 4, size // 4) for offset, size in fields]
        self.block_bytes = sum(size for _, size in fields)
        self.vector_words = 1 if any(offset % 16 or size % 16 for offset, size in fields) else 4
        tiles, column = [], 0
        for offset, size in self.fields:
            tiles += [(offset + start, size, column + start, size - start) for start in range(0, size, WORDS_PER_TILE)]
            column += size
        # In words: (place in the arena for block 0, stride between blocks, column in the parcel, rest of the field)
        self.tiles = torch.tensor(tiles, dtype=torch.int64, device=arena.device)
        self.column_keys = splitmix_torch(_COLUMN_KEY_STREAM, torch.arange(column, device=arena.device)) | 1


def parcel_rows(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    if len(parcel) != len(blocks) * layout.block_bytes:
        raise ValueError(f"a parcel of {len(parcel)} bytes is not {len(blocks)} blocks of {layout.block_bytes}")
    return parcel.view(torch.int32).view(len(blocks), layout.block_bytes // 4)
