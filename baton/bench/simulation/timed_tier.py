"""Host memory and a folder that keep only the names of blocks, and take time."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from baton.bench.simulation.process import WorkerProcess
from baton.cache.spec import CacheSpec
from baton.kv_transfer.staging import Rows
from baton.kv_transfer.tiers.threads import run_into
from baton.kv_transfer.tiers.tier import Pack, Threads, Tier


@dataclass
class Medium:
    """Its reads and writes share one speed, among all the workers that use it."""

    store: str
    capacity: int
    bytes_per_s: float
    tiers: list["TimedTier"] = field(default_factory=list)
    free_at: float = 0.0


class TimedTier(Tier):
    def __init__(self, name: str, spec: CacheSpec, medium: Medium, process: WorkerProcess) -> None:
        super().__init__(name, spec, b"", medium.capacity, Threads(_at_once, _at_once, process.clock))
        self.store = medium.store
        self._medium, self._process = medium, process
        medium.tiers.append(self)

    def write(self, group: str, hashes: list[bytes], rows: Rows, are_sound: list[bool]) -> Future[int]:
        return self._after_moving(rows.size, partial(self._write, group, hashes, rows, are_sound))

    def read(self, group: str, hashes: list[bytes], rows: Rows) -> Future[None]:
        return self._after_moving(rows.size, partial(self._read, group, hashes, rows))

    def _after_moving(self, size: int, job: Callable[[], Any]) -> Future[Any]:
        medium, future = self._medium, Future[Any]()
        medium.free_at = max(medium.free_at, self._process.clock()) + size / medium.bytes_per_s
        self._process.timeline.at(medium.free_at, partial(run_into, job, future))
        self._process.wake(medium.free_at)
        return future

    def _store(self, group: str, hashes: bytes, checksums: bytes, rows: Rows) -> None:
        pack = Pack(group, hashes, checksums, rows.size, self._process.clock(), None)
        for tier in self._medium.tiers:
            tier._make_room(pack.size)
            tier._add(pack)

    def _load(self, pack: Pack, first: int, rows: Rows) -> None:
        pass

    def _checksums(self, group: str, hashes: list[bytes], rows: Rows) -> bytes:
        return b""


def _at_once(job: Callable[[], Any]) -> Future[Any]:
    run_into(job, future := Future[Any]())
    return future
