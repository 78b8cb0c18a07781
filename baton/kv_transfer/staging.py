"""A worker's staging buffer: fixed slots, registered once, and the copies between them and the cache."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.engine.device import Download, upload
from baton.kernels import parcel
from baton.models.cache_tensors import CacheTensors

Blocks = dict[str, list[int]]  # by group: block ids
_ALIGNMENT = 256


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def slot_bytes(spec: CacheSpec, settings: TransferConfig) -> int:
    """A parcel holds whole blocks, so at least one of any group."""
    return _aligned(max(settings.parcel_kib * 1024, *(spec.block_bytes(group) for group in spec.groups)))


def staging_bytes(spec: CacheSpec, settings: TransferConfig) -> int:
    return slot_bytes(spec, settings) * (settings.staging_parcels + 1)


class Staging:
    """Slots are named by their offset. One more, never leased, is for measuring links."""

    def __init__(self, cache: CacheTensors, settings: TransferConfig, device: torch.device) -> None:
        self.slot_bytes = slot_bytes(cache.spec, settings)
        self.buffer = torch.empty(staging_bytes(cache.spec, settings), dtype=torch.uint8, device=device)
        self.probe_slot = settings.staging_parcels * self.slot_bytes
        self._layouts = {name: parcel.BlockLayout(arena, cache.layouts[name]) for name, arena in cache.arenas.items()}
        self._free = list(range(0, self.probe_slot, self.slot_bytes))
        self._quota = -(-settings.staging_parcels // 2)  # so that one stalled peer leaves slots for the others
        self._leased: dict[int, str] = {}
        self._per_peer: Counter[str] = Counter()
        # Copies run beside the engine's steps. Their blocks are pinned, and no launched step writes to them.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(device))
            for name in self._layouts:  # compiles the kernels
                self.pack(self.probe_slot, {name: [SCRATCH_BLOCK]})
                self.unpack(self.probe_slot, {name: [SCRATCH_BLOCK]}).result()

    @property
    def leased(self) -> int:
        return len(self._leased)

    def lease(self, peer: str) -> int | None:
        if not self._free or self._per_peer[peer] >= self._quota:
            return None
        slot = self._free.pop()
        self._leased[slot] = peer
        self._per_peer[peer] += 1
        return slot

    def give_back(self, slot: int) -> None:
        self._per_peer -= Counter([self._leased.pop(slot)])
        self._free.append(slot)

    def segment_bytes(self, group: str, blocks: int) -> int:
        return _aligned(blocks * self._layouts[group].block_bytes)

    def blocks_within(self, group: str, room: int) -> int:
        return room // self._layouts[group].block_bytes

    def pack(self, slot: int, blocks: Blocks) -> Download:
        """The download gives one checksum for each group."""
        return self._copy(parcel.pack, slot, blocks)

    def unpack(self, slot: int, blocks: Blocks) -> Download:
        return self._copy(parcel.unpack, slot, blocks)

    def _copy(
        self, copy: Callable[[parcel.BlockLayout, Tensor, Tensor], Tensor], offset: int, blocks: Blocks
    ) -> Download:
        device = self.buffer.device
        stream: AbstractContextManager[object] = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with stream:
            checksums = []
            uploaded = upload(device, *(np.array(ids, np.int32) for ids in blocks.values()))
            for name, ids in zip(blocks, uploaded, strict=True):
                layout = self._layouts[name]
                checksums.append(copy(layout, ids, self.buffer[offset : offset + len(ids) * layout.block_bytes]))
                offset += self.segment_bytes(name, len(ids))
            return Download(device, *(checksum[0] for checksum in checksums))
