"""Staging and a network that move nothing, and only take time."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from baton.bench.simulation.process import WorkerProcess
from baton.bench.simulation.timed_runner import TimedRunner
from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.kv_transfer.staging import Blocks, Rows, Staging
from baton.messages import Endpoint

_COPY_S = 0.001  # assumed, to pack a parcel and offer it, or to unpack and verify it


class _Copy(NamedTuple):
    process: WorkerProcess
    ends: float

    def ready(self) -> bool:
        return self.process.clock() >= self.ends

    def result(self) -> list[Any]:
        return [[]]


class TimedStaging(Staging):
    def __init__(self, spec: CacheSpec, settings: TransferConfig, runner: TimedRunner) -> None:
        super().__init__(spec, settings)
        self._runner = runner
        self._not_before = 0.0

    def copy(self, slot: int, blocks: Blocks, *, packing: bool) -> _Copy:
        process = self._runner.process
        ends = max(process.clock(), self._not_before) + _COPY_S
        (process.hold if self._runner.host_computes else process.wake)(ends)
        return _Copy(process, ends)

    def download(self, slot: int, group: str, blocks: list[int], rows: Rows) -> _Copy:
        return self.copy(slot, {group: blocks}, packing=True)

    upload = download

    def wait_for_launched_steps(self) -> None:
        self._not_before = self._runner.last_end


class TimedTransport:
    """Everything that a worker receives shares one link."""

    def __init__(self, process: WorkerProcess, staging: Staging, bytes_per_s: float) -> None:
        self.endpoint = Endpoint(b"", 0, staging.slot_bytes, None)
        self._process = process
        self._probe_slot = staging.probe_slot
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0

    def read(
        self, peer: str, remote_offset: int, local_offset: int, size: int, blocks: Blocks | None = None
    ) -> Future[float]:
        future: Future[float] = Future()
        seconds = size / self._bytes_per_s
        if local_offset == self._probe_slot:
            future.set_result(seconds)
        else:
            self._free_at = max(self._free_at, self._process.clock()) + seconds
            self._process.timeline.at(self._free_at, lambda: future.set_result(seconds))
            self._process.wake(self._free_at)
        return future

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        self._process.wake()
        return self.read(peer, 0, local_offset, size)

    def add_peer(self, peer: str, endpoint: Endpoint) -> None:
        pass

    def remove_peer(self, peer: str) -> None:
        pass

    def reset(self, peer: str) -> None:
        pass

    def close(self) -> None:
        pass
