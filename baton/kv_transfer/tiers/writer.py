"""Copies published blocks from the pools to a tier."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import compress
from operator import not_
from typing import NamedTuple

from baton.cache.manager import CacheManager
from baton.kv_transfer.staging import Checksums, Rows, Staging
from baton.kv_transfer.tiers.tier import Tier

_BUFFERS = 2
_MOST_QUEUED = 1024  # runs of blocks
_SLOW_S = 1.0  # a worker stops polling closely for a write that has taken this long


class _Download(NamedTuple):
    group: str
    hashes: list[bytes]
    blocks: list[int]
    allocations: list[int]
    buffer: Rows
    rows: Rows
    slot: int
    copy: Checksums


class TierWriter:
    """It pins nothing, so it takes no room from requests. A block that is evicted before its copy ends is dropped."""

    def __init__(self, tier: Tier, cache: CacheManager, staging: Staging, clock: Callable[[], float]) -> None:
        self._tier = tier
        self._cache = cache
        self._staging = staging
        self._clock = clock
        self._queue: deque[tuple[str, list[bytes]]] = deque()
        self._buffers = [staging.host_buffer() for _ in range(_BUFFERS)]
        self._download: _Download | None = None
        self._writes: deque[tuple[Future[int], Rows, float]] = deque()

    @property
    def busy(self) -> bool:
        if self._writes:
            return bool(self._download) or self._clock() < self._writes[0][2] + _SLOW_S
        return bool(self._download or self._queue)

    def save(self, group: str, hashes: list[bytes]) -> None:
        self._tier.note_use(group, hashes)
        lacking = list(compress(hashes, map(not_, self._tier.has(group, hashes))))
        most = min(self._tier.most_in_a_pack(group), self._staging.blocks_within(group, self._staging.slot_bytes))
        for start in range(0, len(lacking), most) if most else ():
            if len(self._queue) >= _MOST_QUEUED:
                self._queue.popleft()
                self._tier.count_failure("write_dropped")
            self._queue.append((group, lacking[start : start + most]))

    def discard(self) -> None:
        """Nothing that has been saved so far reaches the tier after the jobs that its keeper has now."""
        self._queue.clear()
        if self._download:
            self._download = self._download._replace(allocations=[-1] * len(self._download.blocks))

    def advance(self) -> None:
        while self._writes and self._writes[0][0].done():
            write, buffer, _ = self._writes.popleft()
            self._buffers.append(buffer)
            if write.exception():
                self._tier.count_failure("write_failed", write.exception())
            else:
                self._tier.written_bytes += write.result()
        while True:
            if download := self._download:
                if not download.copy.ready():
                    return
                self._download = None
                self._finish(download)
            if not self._queue or not self._buffers or (slot := self._staging.lease("tiers")) is None:
                return
            self._start(slot, *self._queue.popleft())

    def _start(self, slot: int, group: str, hashes: list[bytes]) -> None:
        pool = self._cache.pools[group]
        found = {each: block for each in hashes if (block := pool.lookup(each)) is not None}
        if len(found) < len(hashes):
            self._tier.count_failure("write_dropped")
        if not found:
            self._staging.give_back(slot)
            return
        blocks, buffer, size = list(found.values()), self._buffers.pop(), self._tier.block_bytes[group]
        rows = buffer[: len(blocks) * size].reshape(-1, size)
        allocations, copy = (
            [pool.allocations[each] for each in blocks],
            self._staging.download(slot, group, blocks, rows),
        )
        self._download = _Download(group, list(found), blocks, allocations, buffer, rows, slot, copy)

    def _finish(self, download: _Download) -> None:
        self._staging.give_back(download.slot)
        pool = self._cache.pools[download.group]
        are_sound = [
            pool.allocations[b] == count for b, count in zip(download.blocks, download.allocations, strict=True)
        ]
        if not all(are_sound):
            self._tier.count_failure("write_dropped")
        write = self._tier.write(download.group, download.hashes, download.rows, are_sound)
        self._writes.append((write, download.buffer, self._clock()))
