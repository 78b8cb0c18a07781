"""Copies blocks between a parcel and the ranks that share them. A parcel has the same bytes under any layout."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.cache.spec import ITEM_BYTES, CacheSpec, Field, Group, held_heads
from baton.distributed.process_group import ProcessGroup
from baton.engine.runner.copies import upload
from baton.kernels.kv_cache import parcel
from baton.models.cache_tensors import CacheTensors

_Shape = tuple[int, tuple[tuple[int, int], ...]]  # of a field's block: rows, and each section's (heads, bytes of one)


class Places(NamedTuple):
    """Block ids."""

    listed: list[int]
    on_device: Tensor


class Copy(Struct, tag=True, array_like=True):
    """Tells the other ranks to do their part."""

    packing: bool
    group: str
    blocks: list[int]


class Shards:
    """Only the first rank has parcels. Whole blocks pass through a scratch buffer, and are checksummed from there."""

    def __init__(
        self,
        spec: CacheSpec,
        cache: CacheTensors,
        process_group: ProcessGroup,
        parcel_bytes: int,
        tell: Callable[[Copy], None],
    ) -> None:
        self._spec, self._process_group, self._tell = spec, process_group, tell
        self._groups = {group.name: group for group in spec.groups}
        self._own = {name: parcel.BlockLayout(arena, cache.layouts[name]) for name, arena in cache.arenas.items()}
        self._scratch = torch.empty(parcel_bytes, dtype=torch.uint8, device=cache.device)
        self._whole = {g.name: parcel.BlockLayout(self._scratch, [(0, spec.block_bytes(g))]) for g in spec.groups}

    def pack(self, group: str, blocks: Places, out: Tensor) -> Tensor:
        """Gives the checksum as `parcel.pack` does."""
        if not any(field.split for field in self._groups[group].fields):
            return parcel.pack(self._own[group], blocks.on_device, out)
        self._tell(Copy(True, group, blocks.listed))
        gathered = self._gather(group, blocks.on_device)
        for whole, parts in self._sections(group, self._rows(group, blocks.on_device), gathered):
            copies = max(1, self._process_group.size // whole.shape[2])
            whole.unflatten(2, (-1, parts.shape[3])).copy_(parts[::copies].movedim(0, 2))
        return parcel.pack(self._whole[group], _in_order(blocks.on_device), out)

    def unpack(self, group: str, blocks: Places, received: Tensor) -> Tensor:
        self._tell(Copy(False, group, blocks.listed))
        checksum = parcel.unpack(self._whole[group], _in_order(blocks.on_device), received)
        self._spread(group, blocks.on_device)
        return checksum

    def follow(self, copy: Copy) -> None:
        (blocks,) = upload(self._scratch.device, np.array(copy.blocks, np.int32))
        (self._gather if copy.packing else self._spread)(copy.group, blocks)

    def _gather(self, group: str, blocks: Tensor) -> Tensor:
        own = self._scratch.new_empty(len(blocks), self._own[group].block_bytes)
        parcel.pack(self._own[group], blocks, own.view(-1))
        return self._process_group.all_gather(own)

    def _spread(self, group: str, blocks: Tensor) -> None:
        rows = self._process_group.broadcast(self._rows(group, blocks))
        own = rows.new_empty(len(blocks), self._own[group].block_bytes)
        for whole, part in self._sections(group, rows, own):
            held = held_heads(whole.shape[2], self._process_group.rank, self._process_group.size)
            part.copy_(whole[:, :, held.start : held.stop])
        parcel.unpack(self._own[group], blocks, own.view(-1))

    def _rows(self, group: str, blocks: Tensor) -> Tensor:
        return self._scratch[: len(blocks) * self._whole[group].block_bytes].view(len(blocks), -1)

    def _sections(self, group: str, whole: Tensor, parts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        shapes = _shapes(self._groups[group], self._spec.block_tokens)
        return zip(_views(whole, shapes, 1), _views(parts, shapes, self._process_group.size), strict=True)


def _in_order(blocks: Tensor) -> Tensor:
    return torch.arange(len(blocks), dtype=blocks.dtype, device=blocks.device)


def _shapes(group: Group, block_tokens: int) -> list[_Shape]:
    """Neighbouring fields that are alike count as one, which saves a copy for each layer."""
    runs = groupby((_shape(field, block_tokens) for field in group.fields), key=lambda shape: shape[1])
    return [(sum(rows for rows, _ in run), sections) for sections, run in runs]


def _shape(field: Field, block_tokens: int) -> _Shape:
    if field.split is None:  # like one head, of which every rank has a copy
        return field.block_bytes(block_tokens) // 4, ((1, 4),)
    axis = field.split.axis
    rows = block_tokens // field.tokens_per_row * math.prod(field.shape[:axis])
    item = math.prod(field.shape[axis + 1 :]) * ITEM_BYTES[field.dtype]
    return rows, tuple((heads, width * item) for heads, width in field.split.sections)


def _views(blocks: Tensor, shapes: list[_Shape], ranks: int) -> Iterator[Tensor]:
    """Each section [..., rows, heads, bytes] of the bytes [..., block] that one of `ranks` holds."""
    offset = 0
    for rows, sections in shapes:
        held = [(len(held_heads(heads, 0, ranks)), width) for heads, width in sections]
        sizes = [heads * width for heads, width in held]
        field = torch.narrow(blocks, -1, offset, rows * sum(sizes)).unflatten(-1, (rows, -1))
        yield from (part.unflatten(-1, shape) for part, shape in zip(field.split(sizes, -1), held, strict=True))
        offset += rows * sum(sizes)
