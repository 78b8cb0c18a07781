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
from baton.kv_transfer.shards import Copy, Places, Shards
from baton.models.cache_tensors import CacheTensors
from baton.models.ranks import ALONE, Team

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
        team: Team = ALONE,
        tell: Callable[[Copy], None] = lambda copy: None,
    ) -> None:
        """`cache` is this rank's share of `spec`, which `team` divides."""
        device = cache.device
        self.slot_bytes = slot_bytes(spec, settings)
        self.buffer = torch.empty(staging_bytes(spec, settings), dtype=torch.uint8, device=device)
        self.probe_slot = settings.staging_parcels * self.slot_bytes
        self._block_bytes = {group.name: spec.block_bytes(group) for group in spec.groups}
        self._shards = Shards(spec, cache, team, self.slot_bytes, tell)
        self._free = list(range(0, self.probe_slot, self.slot_bytes))
        self._quota = -(-settings.staging_parcels // 2)  # so that one stalled peer leaves slots for the others
        self._leased: dict[int, str] = {}
        self._per_peer: Counter[str] = Counter()
        # Copies run beside the engine's steps. Their blocks are pinned, and no launched step writes to them.
        # Among ranks they queue with the steps instead, as collectives on two streams can deadlock.
        self._stream: torch.cuda.Stream | None = None
        if device.type == "cuda" and team.devices is None:
            self._stream = torch.cuda.Stream(device, priority=-1)
            self.wait_for_launched_steps()
        if device.type == "cuda":
            for name in self._block_bytes:  # compiles the kernels
                self.pack(self.probe_slot, {name: [SCRATCH_BLOCK]})
                self.prepare_unpack(self.probe_slot, {name: [SCRATCH_BLOCK]})().result()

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
        """The download is a list with a checksum for each group."""
        return self._prepare(self._shards.pack, slot, blocks)()

    def prepare_unpack(self, slot: int, blocks: Blocks) -> Callable[[], Download]:
        """Does what it can while the parcel is on its way. Calling the result unpacks it."""
        return self._prepare(self._shards.unpack, slot, blocks)

    def _prepare(
        self, copy: Callable[[str, Places, Tensor, Tensor], Tensor], offset: int, blocks: Blocks
    ) -> Callable[[], Download]:
        device, segments = self.buffer.device, []
        with self._on_own_stream():
            checksums = torch.zeros(len(blocks), dtype=torch.int64, device=device)
            uploaded = upload(device, *(np.array(ids, np.int32) for ids in blocks.values()))
        for (name, ids), on_device, checksum in zip(blocks.items(), uploaded, checksums.split(1), strict=True):
            segment = self.buffer[offset : offset + len(ids) * self._block_bytes[name]]
            segments.append((name, Places(ids, on_device), segment, checksum))
            offset += self.segment_bytes(name, len(ids))

        def launch() -> Download:
            with self._on_own_stream():
                for each in segments:
                    copy(*each)
                return Download(device, checksums)

        return launch

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()
