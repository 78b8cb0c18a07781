"""Copies published blocks from the pools to a tier."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate, compress
from operator import not_
from typing import NamedTuple

from baton.cache.manager import CacheManager
from baton.kv_transfer.staging import Checksums, Rows, Staging
from baton.kv_transfer.tiers.tier import Tier

_BUFFERS = 2
_MOST_QUEUED = 1024  # packs of one group
_SLOW_S = 1.0  # a worker stops polling closely for a write that has taken this long


@dataclass
class _Download:
    group: str
    packs: list[list[bytes]]
    allocations: dict[int, int]  # by block, in the order of the packs' hashes
    buffer: Rows
    rows: Rows
    slot: int
    copy: Checksums
    is_wanted: bool = True


class _Write(NamedTuple):
    packs: list[Future[int]]
    buffer: Rows
    began: float


class TierWriter:
    """It pins nothing, so it takes no room from requests. A block that is evicted before its copy ends is dropped.

    A copy may have to wait for a step, so each takes as many packs as it can.
    """

    def __init__(self, tier: Tier, cache: CacheManager, staging: Staging, clock: Callable[[], float]) -> None:
        self._tier = tier
        self._cache = cache
        self._staging = staging
        self._clock = clock
        self._queues: dict[str, deque[list[bytes]]] = {}  # by group, taking turns; none is empty
        self._buffers = [staging.host_buffer() for _ in range(_BUFFERS)]
        self._downloads: deque[_Download] = deque()
        self._writes: deque[_Write] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._queues or self._downloads or self._writes)

    @property
    def busy(self) -> bool:
        """Whether it is worth polling closely."""
        if self._downloads or not self._writes:
            return bool(self._downloads or self._queues)
        return self._clock() < self._writes[0].began + _SLOW_S

    def save(self, group: str, hashes: list[bytes]) -> None:
        self._tier.note_use(group, hashes)
        lacking = list(compress(hashes, map(not_, self._tier.has(group, hashes))))
        most = min(self._tier.most_in_a_pack(group), self._room(group))
        for start in range(0, len(lacking), most) if most else ():
            queue = self._queues.setdefault(group, deque(maxlen=_MOST_QUEUED))
            if len(queue) == _MOST_QUEUED:
                self._tier.count_failure("write_dropped")
            queue.append(lacking[start : start + most])

    def discard(self) -> None:
        """Nothing that has been saved so far reaches the tier after the jobs that its keeper has now."""
        self._queues.clear()
        for download in self._downloads:
            download.is_wanted = False

    def advance(self) -> None:
        while self._writes and self._writes[0].packs[-1].done():
            self._count(self._writes.popleft())
        while self._queues and self._buffers and (slot := self._staging.lease("tiers")) is not None:
            self._start(slot, next(iter(self._queues)))
        while self._downloads and self._downloads[0].copy.ready():
            self._finish(self._downloads.popleft())

    def _room(self, group: str) -> int:
        return self._staging.blocks_within(group, self._staging.slot_bytes)

    def _start(self, slot: int, group: str) -> None:
        queue, pool, packs, allocations = self._queues.pop(group), self._cache.pools[group], [], dict[int, int]()
        while queue and len(allocations) + len(queue[0]) <= self._room(group):
            found = {each: pool.lookup(each) for each in queue.popleft()}
            if None in found.values():
                self._tier.count_failure("write_dropped")
            if new := {each: block for each, block in found.items() if block is not None and block not in allocations}:
                packs.append(list(new))
                allocations |= {block: pool.allocations[block] for block in new.values()}
        if queue:
            self._queues[group] = queue
        if not packs:
            self._staging.give_back(slot)
            return
        buffer, size = self._buffers.pop(), self._tier.block_bytes[group]
        rows = buffer[: len(allocations) * size].reshape(-1, size)
        copy = self._staging.download(slot, group, list(allocations), rows)
        self._downloads.append(_Download(group, packs, allocations, buffer, rows, slot, copy))

    def _finish(self, download: _Download) -> None:
        self._staging.give_back(download.slot)
        if not download.is_wanted:
            self._buffers.append(download.buffer)
            return
        counts = self._cache.pools[download.group].allocations
        are_sound = [counts[block] == count for block, count in download.allocations.items()]
        if not all(are_sound):
            self._tier.count_failure("write_dropped")
        writes = []
        for hashes, stop in zip(download.packs, accumulate(map(len, download.packs)), strict=True):
            part = slice(stop - len(hashes), stop)
            writes.append(self._tier.write(download.group, hashes, download.rows[part], are_sound[part]))
        self._writes.append(_Write(writes, download.buffer, self._clock()))

    def _count(self, write: _Write) -> None:
        self._buffers.append(write.buffer)
        for pack in write.packs:
            if pack.exception():
                self._tier.count_failure("write_failed", pack.exception())
            else:
                self._tier.written_bytes += pack.result()
