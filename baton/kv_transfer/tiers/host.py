"""The tier in a worker's own memory, which it takes from the system only as it fills."""

from baton.cache.spec import CacheSpec
from baton.kv_transfer.staging import Rows
from baton.kv_transfer.tiers.tier import Pack, Threads, Tier


class HostTier(Tier):
    def __init__(self, worker: str, spec: CacheSpec, capacity: int, threads: Threads) -> None:
        super().__init__("host", spec, b"", capacity, threads)
        self.store = f"the memory of {worker}"

    def _store(self, group: str, hashes: bytes, checksums: bytes, rows: Rows) -> None:
        self._make_room(rows.size)
        self._add(Pack(group, hashes, checksums, rows.size, self._threads.clock(), rows.copy()))

    def _load(self, pack: Pack, first: int, rows: Rows) -> None:
        rows[:] = pack.content[first : first + len(rows)]
