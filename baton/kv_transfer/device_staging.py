"""The copies between one rank's staging buffer and its cache, both on its device."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray

from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.engine.runner.copies import Download
from baton.kernels.kv_cache.parcel import BlockLayout
from baton.kv_transfer.cuda_driver import shareable_bytes
from baton.kv_transfer.shards import GroupShards, Heads, Piece
from baton.kv_transfer.slot_copies import Segment, SlotCopies
from baton.kv_transfer.staging import Blocks, Rows, Staging, staging_bytes
from baton.models.cache_tensors import CacheTensors


class DeviceStaging(Staging):
    """Slots are as large as a whole parcel on every rank. A rank copies only its own heads, to their places in it."""

    def __init__(
        self, spec: CacheSpec, cache: CacheTensors, settings: TransferConfig, rank: int = 0, ranks: int = 1
    ) -> None:
        """`cache` is this rank's share of `spec`."""
        super().__init__(spec, settings)
        self.rank, self.ranks, device = rank, ranks, cache.device
        self.shards = {group.name: GroupShards(spec, group, ranks) for group in spec.groups}
        self.buffer = shareable_bytes(staging_bytes(spec, settings), device)
        # Copies run beside the engine's steps. Their blocks are pinned, and no launched step writes to them.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        layouts = {packing: self._layouts(cache, packing=packing) for packing in (False, True)}
        room = {name: min(count, self.blocks_within(name, self.slot_bytes)) for name, count in cache.blocks.items()}
        self.wait_for_launched_steps()
        self._copies = {
            slot: SlotCopies(layouts, room, self.buffer[slot:][: self.slot_bytes], self._stream) for slot in self._free
        }

    def wait_for_launched_steps(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.buffer.device))

    def copy(self, slot: int, blocks: Blocks, *, packing: bool) -> Download:
        return self._copies[slot].launch(list(self._segments(blocks)), packing=packing)

    def pieces(self, blocks: Blocks, wanted: Heads, ranks: int) -> dict[int, list[Piece]]:
        """Where the wanted heads lie in a parcel of these blocks, by their owner among `ranks`."""
        by_owner: defaultdict[int, list[Piece]] = defaultdict(list)
        for name, ids, start in self._segments(blocks):
            for owner, pieces in self.shards[name].pieces(len(ids), wanted, ranks).items():
                by_owner[owner] += [(start + offset, size) for offset, size in pieces if size]
        return {owner: pieces for owner, pieces in by_owner.items() if pieces}

    def host_buffer(self) -> NDArray[np.uint8]:
        return torch.empty(self.slot_bytes, dtype=torch.uint8, pin_memory=self.buffer.is_cuda).numpy()

    def download(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Download:
        self.copy(slot, {group: blocks}, packing=True)
        return self.to_host(slot, rows)

    def upload(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Download:
        self.from_host(slot, rows)
        return self.copy(slot, {group: blocks}, packing=False)

    def to_host(self, slot: int, rows: Rows) -> Download:
        with self._stream or nullcontext():
            torch.from_numpy(rows).view(-1).copy_(self.buffer[slot:][: rows.size], non_blocking=True)
            return Download(self.buffer.device)

    def from_host(self, slot: int, rows: Rows) -> Download:
        with self._stream or nullcontext():
            self.buffer[slot:][: rows.size].copy_(torch.from_numpy(rows).view(-1), non_blocking=True)
            return Download(self.buffer.device)

    def _segments(self, blocks: Blocks) -> Iterator[Segment]:
        offset = 0
        for name, ids in blocks.items():
            yield Segment(name, ids, offset)
            offset += self.segment_bytes(name, len(ids))

    def _layouts(self, cache: CacheTensors, *, packing: bool) -> dict[str, BlockLayout]:
        layouts = {}
        for name, shards in self.shards.items():
            runs = shards.runs([offset for offset, _ in cache.layouts[name]], self.rank, self.ranks, packing=packing)
            layouts[name] = BlockLayout(cache.arenas[name], list(runs), shards.block_bytes)
        return layouts
