"""Copies cache blocks to and from a contiguous parcel, and checksums the parcel in the same pass.

A parcel holds one block after another, as its layout orders them. Read as int32 words [blocks, words per block],
its checksum is the sum of word x row key x column key, modulo 2**64. The keys are odd, so a change to one word always
shows, and pseudo-random, so moved words and blocks do too. It detects accidents, not forgery.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.kv_cache.parcel.operands import BlockLayout, Run
from baton.kernels.kv_cache.parcel.reference import pack_torch, unpack_torch
from baton.kernels.kv_cache.parcel.triton_kernel import copy_listed_triton

__all__ = ["LISTING_HEADER", "BlockLayout", "Run", "copy_listed"]

LISTING_HEADER = 3


def copy_listed(layout: BlockLayout, listing: Tensor, buffer: Tensor, checksums: Tensor, *, packing: bool) -> None:
    """Copy blocks to a parcel in `buffer`, or from it whatever its checksum, in a launch that a CUDA graph can hold.

    `listing` is int64: how many blocks, the parcel's offset in `buffer`, and which of the zeroed `checksums` is its
    own; then the ids.
    """
    header, blocks = listing[:LISTING_HEADER], listing[LISTING_HEADER:]
    if dispatch.runs_triton(buffer):
        copy_listed_triton(layout, header, blocks, buffer, checksums, packing=packing)
        return
    count, offset, place = header.tolist()
    if count:
        parcel = buffer[offset : offset + count * layout.block_bytes]
        checksums[place] = (pack_torch if packing else unpack_torch)(layout, blocks[:count], parcel)
