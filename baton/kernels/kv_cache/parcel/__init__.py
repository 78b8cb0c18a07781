"""Copies cache blocks to and from a contiguous parcel, and checksums the parcel in the same pass.

A parcel holds one block after another, each with its fields in order. Read as int32 words [blocks, words per block],
its checksum is the sum of word x row key x column key, modulo 2**64. The keys are odd, so a change to one word always
shows, and pseudo-random, so moved words and blocks do too. It detects accidents, not forgery.
"""

import torch
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.parcel.operands import BlockLayout
from baton.kernels.kv_cache.parcel.reference import pack_torch, unpack_torch
from baton.kernels.kv_cache.parcel.triton_kernel import launch, pack_triton, unpack_triton

__all__ = ["LISTING_HEADER", "BlockLayout", "copy_listed", "pack", "unpack"]

LISTING_HEADER = 3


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
        launch(layout, blocks, buffer.view(torch.int32), checksums, header, packing=packing)
        return
    count, offset, place = header.tolist()
    if count:
        parcel = buffer[offset : offset + count * layout.block_bytes]
        checksums[place] = (pack_torch if packing else unpack_torch)(layout, blocks[:count], parcel)
