"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.kv_cache.parcel.operands import (
    ROW_KEY_STREAM,
    TILE_ENTRIES,
    WORDS_PER_TILE,
    BlockLayout,
)
from baton.kernels.sizes import cdiv
from baton.kernels.splitmix import splitmix

_TILE_BLOCKS = 16


def copy_listed_triton(
    layout: BlockLayout, header: Tensor, blocks: Tensor, buffer: Tensor, checksums: Tensor, *, packing: bool
) -> None:
    if not layout.runs:
        return
    _copy_kernel[(len(layout.tiles) * cdiv(len(blocks), _TILE_BLOCKS),)](
        layout.words,
        layout.tiles,
        layout.column_keys,
        blocks,
        buffer.view(torch.int32),
        checksums,
        header,
        TILES=len(layout.tiles),
        BLOCK_WORDS=layout.block_bytes // 4,
        VECTOR_WORDS=layout.vector_words,
        HAS_GAPS=layout.has_gaps,
        PACKING=packing,
        ROW_STREAM=ROW_KEY_STREAM,
        TILE_BLOCKS=_TILE_BLOCKS,
        TILE_WORDS=WORDS_PER_TILE,
        ENTRIES=TILE_ENTRIES,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["blocks", "header"])
def _copy_kernel(
    arena: tl.tensor,
    tiles: tl.tensor,
    column_keys: tl.tensor,
    blocks: tl.tensor,
    parcel: tl.tensor,
    checksum: tl.tensor,
    header: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    VECTOR_WORDS: tl.constexpr,
    HAS_GAPS: tl.constexpr,
    PACKING: tl.constexpr,
    ROW_STREAM: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_WORDS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    block_count = tl.load(header)
    parcel += tl.multiple_of(tl.load(header + 1) // 4, 4)
    checksum += tl.load(header + 2)
    if tl.program_id(0) // TILES * TILE_BLOCKS >= block_count:
        return
    tile = tiles + tl.program_id(0) % TILES * ENTRIES
    offset = tl.multiple_of(tl.load(tile), VECTOR_WORDS)
    stride = tl.multiple_of(tl.load(tile + 1), VECTOR_WORDS)
    start = tl.multiple_of(tl.load(tile + 7), VECTOR_WORDS)
    column = tl.multiple_of(tl.load(tile + 2), VECTOR_WORDS) + start
    rest = tl.multiple_of(tl.load(tile + 3), VECTOR_WORDS) - start
    places = start + tl.arange(0, TILE_WORDS)
    if HAS_GAPS:
        width = tl.load(tile + 4).to(tl.int32)
        places += places.to(tl.int32) // width * (tl.load(tile + 5) - width)
        places = tl.max_contiguous(tl.multiple_of(places, VECTOR_WORDS), VECTOR_WORDS)
    rows = (tl.program_id(0) // TILES * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)).to(tl.int64)[:, None]
    lanes = tl.arange(0, TILE_WORDS)[None, :]
    in_arena = arena + offset + tl.load(blocks + rows, rows < block_count, 0) * stride + places[None, :]
    in_parcel = parcel + rows * BLOCK_WORDS + column + lanes
    mask = (rows < block_count) & (lanes < rest)
    words = tl.load(in_arena if PACKING else in_parcel, mask, 0)
    tl.store(in_parcel if PACKING else in_arena, words, mask)
    keys = tl.load(column_keys + column + lanes, lanes < rest, 0)
    terms = words.to(tl.int64) * keys * (splitmix(ROW_STREAM, rows) | 1)
    tl.atomic_add(checksum, tl.sum(terms) * tl.load(tile + 6), sem="relaxed")
