"""Copies cache blocks to and from a contiguous parcel, and checksums the parcel in the same pass.

A parcel holds one block after another, each with its fields in order. Read as int32 words [blocks, words per block],
its checksum is the sum of word x row key x column key, modulo 2**64. The keys are odd, so a change to one word always
shows, and pseudo-random, so moved words and blocks do too. It detects accidents, not forgery.
"""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sizes import cdiv
from baton.kernels.splitmix import splitmix, splitmix_torch

LISTING_HEADER = 3
_ROW_STREAM = 1
_COLUMN_STREAM = 2
_TILE_BLOCKS = 16
_TILE_WORDS = 256
_TWIN_CHUNK_WORDS = 1 << 17  # widened to int64, this stays in a CPU's cache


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
            tiles += [(offset + start, size, column + start, size - start) for start in range(0, size, _TILE_WORDS)]
            column += size
        # In words: (place in the arena for block 0, stride between blocks, column in the parcel, rest of the field)
        self.tiles = torch.tensor(tiles, dtype=torch.int64, device=arena.device)
        self.column_keys = splitmix_torch(_COLUMN_STREAM, torch.arange(column, device=arena.device)) | 1


def pack(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    """Copy `blocks` (int32 ids) to `parcel`, and return its checksum as int64 [1], without waiting for the device.

    `parcel` is uint8, 16-byte aligned, and exactly `len(blocks) * layout.block_bytes` long.
    """
    return (pack_triton if dispatch.runs_triton(parcel) else pack_torch)(layout, blocks, parcel)


def unpack(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    """The reverse of `pack`. The blocks are written whatever the returned checksum turns out to be."""
    return (unpack_triton if dispatch.runs_triton(parcel) else unpack_torch)(layout, blocks, parcel)


def copy_listed(layout: BlockLayout, listing: Tensor, buffer: Tensor, checksums: Tensor, *, packing: bool) -> None:
    """`pack` or `unpack` in a launch of fixed shape, which a CUDA graph can hold.

    `listing` is int64: how many blocks, the parcel's offset in `buffer`, and which of the zeroed `checksums` is its
    own; then the ids.
    """
    header, blocks = listing[:LISTING_HEADER], listing[LISTING_HEADER:]
    if dispatch.runs_triton(buffer):
        _launch(layout, blocks, buffer.view(torch.int32), checksums, header, packing=packing)
        return
    count, offset, place = header.tolist()
    if count:
        parcel = buffer[offset : offset + count * layout.block_bytes]
        checksums[place] = (pack_torch if packing else unpack_torch)(layout, blocks[:count], parcel)


def pack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = _parcel_rows(layout, blocks, parcel)
    for field, columns in _field_views(layout, rows):
        columns.copy_(field.index_select(0, blocks))
    return _checksum(layout, rows)


def unpack_torch(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = _parcel_rows(layout, blocks, parcel)
    for field, columns in _field_views(layout, rows):
        field.index_copy_(0, blocks.long(), columns)
    return _checksum(layout, rows)


def pack_triton(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = _parcel_rows(layout, blocks, parcel)
    return _launch(layout, blocks, rows, parcel.new_zeros(1, dtype=torch.int64), None, packing=True)


def unpack_triton(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    rows = _parcel_rows(layout, blocks, parcel)
    return _launch(layout, blocks, rows, parcel.new_zeros(1, dtype=torch.int64), None, packing=False)


def _parcel_rows(layout: BlockLayout, blocks: Tensor, parcel: Tensor) -> Tensor:
    if len(parcel) != len(blocks) * layout.block_bytes:
        raise ValueError(f"a parcel of {len(parcel)} bytes is not {len(blocks)} blocks of {layout.block_bytes}")
    return parcel.view(torch.int32).view(len(blocks), layout.block_bytes // 4)


def _field_views(layout: BlockLayout, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each field as [at least all blocks, words] in the arena, with its columns of the parcel."""
    columns = rows.split([size for _, size in layout.fields], dim=1)
    for (offset, size), part in zip(layout.fields, columns, strict=True):
        yield layout.words[offset:].unfold(0, size, size), part


def _checksum(layout: BlockLayout, rows: Tensor) -> Tensor:
    chunks = rows.split(max(1, _TWIN_CHUNK_WORDS // rows.shape[1]))
    row_sums = torch.cat([chunk.long().mul_(layout.column_keys).sum(1) for chunk in chunks])
    row_keys = splitmix_torch(_ROW_STREAM, torch.arange(len(rows), device=rows.device)) | 1
    return torch.sum(row_sums * row_keys, 0, keepdim=True)


def _launch(
    layout: BlockLayout, blocks: Tensor, words: Tensor, checksum: Tensor, header: Tensor | None, *, packing: bool
) -> Tensor:
    _copy_kernel[(len(layout.tiles) * cdiv(len(blocks), _TILE_BLOCKS),)](
        layout.words,
        layout.tiles,
        layout.column_keys,
        blocks,
        words,
        checksum,
        len(blocks),
        header,
        TILES=len(layout.tiles),
        BLOCK_WORDS=layout.block_bytes // 4,
        VECTOR_WORDS=layout.vector_words,
        PACKING=packing,
        ROW_STREAM=_ROW_STREAM,
        TILE_BLOCKS=_TILE_BLOCKS,
        TILE_WORDS=_TILE_WORDS,
        num_warps=8,
    )
    return checksum


@triton.jit(do_not_specialize=["blocks", "block_count", "header"])
def _copy_kernel(
    arena: tl.tensor,
    tiles: tl.tensor,
    column_keys: tl.tensor,
    blocks: tl.tensor,
    parcel: tl.tensor,
    checksum: tl.tensor,
    block_count: tl.tensor,
    header: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    VECTOR_WORDS: tl.constexpr,
    PACKING: tl.constexpr,
    ROW_STREAM: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
) -> None:
    if header is not None:
        block_count = tl.load(header)
        parcel += tl.multiple_of(tl.load(header + 1) // 4, 4)
        checksum += tl.load(header + 2)
    if tl.program_id(0) // TILES * TILE_BLOCKS >= block_count:
        return
    tile = tiles + tl.program_id(0) % TILES * 4
    offset = tl.multiple_of(tl.load(tile), VECTOR_WORDS)
    stride = tl.multiple_of(tl.load(tile + 1), VECTOR_WORDS)
    column = tl.multiple_of(tl.load(tile + 2), VECTOR_WORDS)
    rest = tl.multiple_of(tl.load(tile + 3), VECTOR_WORDS)
    rows = (tl.program_id(0) // TILES * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)).to(tl.int64)[:, None]
    lanes = tl.arange(0, TILE_WORDS)[None, :]
    in_arena = arena + offset + tl.load(blocks + rows, rows < block_count, 0) * stride + lanes
    in_parcel = parcel + rows * BLOCK_WORDS + column + lanes
    mask = (rows < block_count) & (lanes < rest)
    words = tl.load(in_arena if PACKING else in_parcel, mask, 0)
    tl.store(in_parcel if PACKING else in_arena, words, mask)
    keys = tl.load(column_keys + column + lanes, lanes < rest, 0)
    terms = words.to(tl.int64) * keys * (splitmix(ROW_STREAM, rows) | 1)
    tl.atomic_add(checksum, tl.sum(terms), sem="relaxed")
