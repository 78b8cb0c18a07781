"""A worker's staging buffer: fixed slots, registered once, and the copies between them and the cache."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from baton.engine.runner.copies import Download, upload
from baton.kernels.kv_cache.parcel import BlockLayout
from baton.kv_transfer.shards import Copy, Places, Shards
from baton.kv_transfer.slot_copies import Segment, SlotCopies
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

    def __init__(
        self,
        spec: CacheSpec,
        cache: CacheTensors,
        settings: TransferConfig,
        process_group: ProcessGroup = SINGLE_PROCESS,
        tell: Callable[[Copy], None] = lambda copy: None,
    ) -> None:
        """`cache` is this rank's share of `spec`, which `process_group` divides."""
        device = cache.device
        self.slot_bytes = slot_bytes(spec, settings)
        self.buffer = torch.empty(staging_bytes(spec, settings), dtype=torch.uint8, device=device)
        self.probe_slot = settings.staging_parcels * self.slot_bytes
        self._block_bytes = {group.name: spec.block_bytes(group) for group in spec.groups}
        self._free = list(range(0, self.probe_slot, self.slot_bytes))
        self._quota = -(-settings.staging_parcels // 2)  # so that one stalled peer leaves slots for the others
        self._leased: dict[int, str] = {}
        self._per_peer: Counter[str] = Counter()
        # Copies run beside the engine's steps. Their blocks are pinned, and no launched step writes to them.
        # Among ranks they queue with the steps instead, as collectives on two streams can deadlock.
        is_alone, on_gpu = process_group.devices is None, device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-1) if is_alone and on_gpu else None
        self._copies = self._slot_copies(cache) if is_alone else {}
        self._shards = None if is_alone else Shards(spec, cache, process_group, self.slot_bytes, tell)
        if self._shards and on_gpu:
            for name in self._block_bytes:  # compiles the kernels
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
        return _aligned(blocks * self._block_bytes[group])

    def blocks_within(self, group: str, room: int) -> int:
        return room // self._block_bytes[group]

    def wait_for_launched_steps(self) -> None:
        """On the device, and for all copies from now on."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.buffer.device))

    def pack(self, slot: int, blocks: Blocks) -> Download:
        """The download is a list with a checksum for each group. Read it before giving the slot back."""
        return self._copy(slot, blocks, packing=True)

    def unpack(self, slot: int, blocks: Blocks) -> Download:
        return self._copy(slot, blocks, packing=False)

    def _copy(self, slot: int, blocks: Blocks, *, packing: bool) -> Download:
        segments, offset = [], 0
        for name, ids in blocks.items():
            segments.append(Segment(name, ids, offset))
            offset += self.segment_bytes(name, len(ids))
        if self._shards is None:
            return self._copies[slot].launch(segments, packing=packing)
        device, copy, checksums = self.buffer.device, self._shards.pack if packing else self._shards.unpack, []
        uploaded = upload(device, *(np.array(ids, np.int32) for ids in blocks.values()))
        for (name, ids, offset), on_device in zip(segments, uploaded, strict=True):
            segment = self.buffer[slot + offset :][: len(ids) * self._block_bytes[name]]
            checksums.append(copy(name, Places(ids, on_device), segment))
        return Download(device, torch.cat(checksums))

    def _slot_copies(self, cache: CacheTensors) -> dict[int, SlotCopies]:
        layouts = {name: BlockLayout(arena, cache.layouts[name]) for name, arena in cache.arenas.items()}
        room = {name: min(count, self.blocks_within(name, self.slot_bytes)) for name, count in cache.blocks.items()}
        self.wait_for_launched_steps()
        return {
            slot: SlotCopies(layouts, room, self.buffer[slot:][: self.slot_bytes], self._stream) for slot in self._free
        }
