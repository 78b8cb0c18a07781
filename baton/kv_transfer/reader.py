"""Runs NIXL reads on a thread of their own, since some transports copy inside the call that starts one."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import torch

from baton.kv_transfer.agent import Agent, LinkError
from baton.messages import Endpoint

logger = logging.getLogger(__name__)
_POLL_S = 50e-6


class Reader:
    def __init__(self, agent: Agent, device: torch.device) -> None:
        self._agent = agent
        self._endpoints: dict[str, Endpoint] = {}
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._reads: dict[int, tuple[str, float, Future[float]]] = {}
        self._thread = threading.Thread(target=self._run, args=(device,), name="nixl-reader", daemon=True)
        self._thread.start()

    def add_peer(self, peer: str, endpoint: Endpoint) -> None:
        self.reset(peer)
        self._commands.put(lambda: self._endpoints.update({peer: endpoint}))

    def remove_peer(self, peer: str) -> None:
        self._commands.put(lambda: self._endpoints.pop(peer, None))
        self.reset(peer)

    def reset(self, peer: str) -> None:
        """Close the connection, which also ends the reads that a frozen peer left hanging."""
        self._commands.put(lambda: self._agent.disconnect(peer))

    def read(self, peer: str, remote_offset: int, local_offset: int, size: int) -> Future[float]:
        """The future gives the seconds taken, or a LinkError. Until then the local bytes may be written to."""
        return self._read_into(Future(), peer, remote_offset, local_offset, size)

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        """Like `read`, but after a first read that pays for the connection."""
        second: Future[float] = Future()
        first = self.read(peer, 0, local_offset, size)
        first.add_done_callback(lambda _: self._read_into(second, peer, 0, local_offset, size))
        return second

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _read_into(
        self, future: Future[float], peer: str, remote_offset: int, local_offset: int, size: int
    ) -> Future[float]:
        def start() -> None:
            try:
                if peer not in self._endpoints:
                    raise LinkError("the peer has left")
                if not self._agent.is_connected(peer):
                    self._agent.connect(peer, self._endpoints[peer])
                started = time.perf_counter()
                self._reads[self._agent.start_read(peer, (remote_offset, local_offset, size))] = peer, started, future
            except LinkError as error:
                self._fail(peer, future, error)

        self._commands.put(start)
        return future

    def _run(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # UCX uses the calling thread's context
        while True:
            with suppress(Empty):
                if (command := self._commands.get(timeout=_POLL_S if self._reads else None)) is None:
                    return
                command()
            for handle, (peer, started, future) in list(self._reads.items()):
                try:
                    if not self._agent.has_finished(handle):
                        continue
                    future.set_result(time.perf_counter() - started)
                except LinkError as error:
                    self._fail(peer, future, error)
                del self._reads[handle]

    def _fail(self, peer: str, future: Future[float], error: LinkError) -> None:
        logger.debug("a read from %s failed: %s", peer, error)
        self._agent.disconnect(peer)  # the next read connects afresh
        future.set_exception(error)
