"""The copies between a worker's staging buffer and its cache, both on its device."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from baton.engine.runner.copies import Download, upload
from baton.kernels.kv_cache.parcel import BlockLayout
from baton.kv_transfer.shards import Copy, Places, Shards
from baton.kv_transfer.slot_copies import Segment, SlotCopies
from baton.kv_transfer.staging import Blocks, Rows, Staging, staging_bytes
from baton.models.cache_tensors import CacheTensors


class DeviceStaging(Staging):
    def __init__(
        self,
        spec: CacheSpec,
        cache: CacheTensors,
        settings: TransferConfig,
        process_group: ProcessGroup = SINGLE_PROCESS,
        tell: Callable[[Copy], None] = lambda copy: None,
    ) -> None:
        """`cache` is this rank's share of `spec`, which `process_group` divides."""
        super().__init__(spec, settings)
        device = cache.device
        self.buffer = torch.empty(staging_bytes(spec, settings), dtype=torch.uint8, device=device)
        # Copies run beside the engine's steps. Their blocks are pinned, and no launched step writes to them.
        # Among ranks they queue with the steps instead, as collectives on two streams can deadlock.
        is_alone, on_gpu = process_group.devices is None, device.type == "cuda"
        self._stream = torch.cuda.Stream(device, priority=-1) if is_alone and on_gpu else None
        self._copies = self._slot_copies(cache) if is_alone else {}
        self._shards = None if is_alone else Shards(spec, cache, process_group, self.slot_bytes, tell)
        if self._shards and on_gpu:
            for name in self._block_bytes:  # compiles the kernels
                for packing in (True, False):
                    self.copy(self.probe_slot, {name: [SCRATCH_BLOCK]}, packing=packing).result()

    def wait_for_launched_steps(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.buffer.device))

    def copy(self, slot: int, blocks: Blocks, *, packing: bool) -> Download:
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

    def host_buffer(self) -> NDArray[np.uint8]:
        return torch.empty(self.slot_bytes, dtype=torch.uint8, pin_memory=self.buffer.is_cuda).numpy()

    def download(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Download:
        self.copy(slot, {group: blocks}, packing=True)
        with self._stream or nullcontext():
            torch.from_numpy(rows).view(-1).copy_(self.buffer[slot:][: rows.size], non_blocking=True)
            return Download(self.buffer.device)

    def upload(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Download:
        with self._stream or nullcontext():
            self.buffer[slot:][: rows.size].copy_(torch.from_numpy(rows).view(-1), non_blocking=True)
        return self.copy(slot, {group: blocks}, packing=False)

    def _slot_copies(self, cache: CacheTensors) -> dict[int, SlotCopies]:
        layouts = {name: BlockLayout(arena, cache.layouts[name]) for name, arena in cache.arenas.items()}
        room = {name: min(count, self.blocks_within(name, self.slot_bytes)) for name, count in cache.blocks.items()}
        self.wait_for_launched_steps()
        return {
            slot: SlotCopies(layouts, room, self.buffer[slot:][: self.slot_bytes], self._stream) for slot in self._free
        }
