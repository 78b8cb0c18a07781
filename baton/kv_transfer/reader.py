"""Reads by NIXL. They run on a thread, since some transports copy inside the call that starts one."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from baton.kv_transfer.agent import Agent, LinkError
from baton.messages import Endpoint

_POLL_S = 50e-6
_HUNG_POLL_S = 0.01
_CLOSE_WAIT_S = 5.0


class _Read(NamedTuple):
    endpoint: Endpoint
    started: float
    future: Future[float]


class Reader:
    """NIXL cannot cancel a read, so each keeps its connection and its local bytes until it completes or fails."""

    def __init__(self, agent: Agent, device: torch.device, parcel_bytes: int) -> None:
        self.endpoint = agent.endpoint(parcel_bytes)
        self._agent = agent
        self._endpoints: dict[str, Endpoint] = {}
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._reads: dict[int, _Read] = {}  # by NIXL handle
        self._draining: set[Endpoint] = set()  # connections to close as soon as their reads have ended
        self._close_deadline = math.inf
        self._thread = threading.Thread(target=self._run, args=(device,), name="nixl-reader", daemon=True)
        self._thread.start()

    def add_peer(self, peer: str, endpoint: Endpoint) -> None:
        self._commands.put(lambda: self._set_endpoint(peer, endpoint))

    def remove_peer(self, peer: str) -> None:
        self.reset(peer)
        self._commands.put(lambda: self._endpoints.pop(peer, None))

    def reset(self, peer: str) -> None:
        self._commands.put(lambda: self._drain(peer))

    def read(self, peer: str, remote_offset: int, local_offset: int, size: int) -> Future[float]:
        return self.read_pieces(peer, [(remote_offset, local_offset, size)])

    def read_pieces(self, peer: str, pieces: list[tuple[int, int, int]]) -> Future[float]:
        """Each is a remote offset, a local offset and a size."""
        return self._read_into(Future(), peer, pieces)

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        second: Future[float] = Future()
        first = self.read(peer, 0, local_offset, size)
        first.add_done_callback(lambda _: self._read_into(second, peer, [(0, local_offset, size)]))
        return second

    def close(self) -> None:
        """Wait for the reads in flight, then close the agent. Over TCP, UCX aborts a peer whose reader vanishes."""
        self._commands.put(self._begin_closing)
        self._thread.join()

    def _set_endpoint(self, peer: str, endpoint: Endpoint) -> None:
        if self._endpoints.get(peer) != endpoint:
            self._drain(peer)
            self._endpoints[peer] = endpoint

    def _drain(self, peer: str) -> None:
        if peer in self._endpoints:
            self._draining.add(self._endpoints[peer])

    def _begin_closing(self) -> None:
        self._endpoints.clear()
        self._close_deadline = time.monotonic() + _CLOSE_WAIT_S

    def _read_into(self, future: Future[float], peer: str, pieces: list[tuple[int, int, int]]) -> Future[float]:
        def start() -> None:
            try:
                if (endpoint := self._endpoints.get(peer)) is None:
                    raise LinkError("the peer has left")
                if endpoint in self._draining:
                    raise LinkError("an earlier read from the peer has not ended")
                self._agent.connect(endpoint)
                read = _Read(endpoint, time.perf_counter(), future)
                self._reads[self._agent.start_read(endpoint, *pieces)] = read
            except Exception as error:  # an error that ended this thread would leave every later read hanging
                self._drain(peer)
                future.set_exception(error)

        self._commands.put(start)
        return future

    def _run(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # UCX uses the calling thread's context
        while self._close_deadline == math.inf or (self._reads and time.monotonic() < self._close_deadline):
            with suppress(Empty):
                self._commands.get(timeout=self._poll_interval())()
            self._poll()
        self._agent.close()
        for read in self._reads.values():
            read.future.set_exception(LinkError("the reader has closed"))
        while not self._commands.empty():
            self._commands.get()()

    def _poll_interval(self) -> float | None:
        if not self._reads:
            return None
        return _HUNG_POLL_S if all(read.endpoint in self._draining for read in self._reads.values()) else _POLL_S

    def _poll(self) -> None:
        for handle, read in list(self._reads.items()):
            try:
                if not self._agent.has_finished(handle):
                    continue
            except LinkError as error:
                self._draining.add(read.endpoint)  # so that a later read connects afresh
                read.future.set_exception(error)
            else:
                read.future.set_result(time.perf_counter() - read.started)
            del self._reads[handle]
        for endpoint in self._draining - {read.endpoint for read in self._reads.values()}:
            self._draining.remove(endpoint)
            self._agent.disconnect(endpoint)
