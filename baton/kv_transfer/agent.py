"""The few NIXL calls that Baton makes."""

import os
from contextlib import suppress
from typing import Any

from torch import Tensor

from baton.errors import ConfigError
from baton.messages import Endpoint

# The progress thread sleeps on UCX's event descriptor for at most this long. NIXL's high-level Python agent
# fixes it at 0, which keeps a core busy for ever, so the bindings are used directly.
_PROGRESS_WAIT_US = 100_000


class LinkError(Exception):
    """NIXL could not reach a peer, or lost it."""


class Agent:
    """Owns one registered buffer. After construction, one thread at a time may use it."""

    def __init__(self, name: str, buffer: Tensor, interfaces: str) -> None:
        # UCX takes its settings from the environment when it is loaded.
        os.environ["UCX_NET_DEVICES"] = interfaces
        os.environ.setdefault("UCX_TCP_CONN_NB", "y")  # or connecting to a silent peer stalls reads from all others
        os.environ.setdefault("UCX_TCP_USER_TIMEOUT", "10s")  # or a read on a dead link keeps its slot for minutes
        if buffer.is_cuda:
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")  # or reads crawl through the host
        from nixl import _bindings as nixl

        self._nixl = nixl
        self._errors = tuple(getattr(nixl, name) for name in dir(nixl) if name.endswith("Error"))
        self._buffer = buffer
        self._gpu = buffer.device.index if buffer.is_cuda else None
        self._peer_names: dict[Endpoint, str] = {}  # NIXL's names for the connected peers
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, _PROGRESS_WAIT_US
        self._agent = nixl.nixlAgent(name, config)
        try:
            backend = self._agent.createBackend("UCX", {})
            region = (buffer.data_ptr(), buffer.numel(), self._gpu or 0, "")
            self._agent.registerMem(nixl.nixlRegDList(self._memory(self._gpu), [region]), [backend])
        except self._errors as error:
            raise ConfigError(f"transfer.interfaces: UCX did not start on {interfaces!r}: {error}") from error

    def endpoint(self, parcel_bytes: int) -> Endpoint:
        return Endpoint(self._agent.getLocalMD(), self._buffer.data_ptr(), parcel_bytes, self._gpu)

    def connect(self, peer: Endpoint) -> None:
        if peer not in self._peer_names:
            self._peer_names[peer] = self._call(self._agent.loadRemoteMD, peer.metadata).decode()

    def disconnect(self, peer: Endpoint) -> None:
        """No read from the peer may be in flight: UCX would go on with it, using remote keys that this frees."""
        if peer in self._peer_names:
            with suppress(LinkError):  # NIXL forgets a peer by itself when it sees it disconnect
                self._call(self._agent.invalidateRemoteMD, self._peer_names.pop(peer))

    def close(self) -> None:
        """Stop serving reads. Left to the garbage collector, the buffer could be freed while UCX still sends it."""
        del self._agent

    def start_read(self, peer: Endpoint, *pieces: tuple[int, int, int]) -> int:
        """Each piece is (remote offset, local offset, size). Returns a handle.

        Over shared memory, this call does the whole copy.
        """
        nixl, name, address = self._nixl, self._peer_names[peer], self._buffer.data_ptr()
        here = [(address + offset, size, self._gpu or 0) for _, offset, size in pieces]
        there = [(peer.address + offset, size, peer.gpu or 0) for offset, _, size in pieces]
        local = nixl.nixlXferDList(self._memory(self._gpu), here)
        remote = nixl.nixlXferDList(self._memory(peer.gpu), there)
        handle: int = self._call(self._agent.createXferReq, nixl.NIXL_READ, local, remote, name, "", [])
        try:
            self._call(self._agent.postXferReq, handle, "")
        except LinkError:
            self._release(handle)
            raise
        return handle

    def has_finished(self, handle: int) -> bool:
        """Once it returns True or raises, the handle is gone."""
        try:
            if self._call(self._agent.getXferStatus, handle) == self._nixl.NIXL_IN_PROG:
                return False
        except LinkError:
            self._release(handle)
            raise
        self._release(handle)
        return True

    def _release(self, handle: int) -> None:
        with suppress(LinkError):
            self._call(self._agent.releaseXferReq, handle)

    def _memory(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _call(self, function: Any, *arguments: object) -> Any:
        try:
            return function(*arguments)
        except (RuntimeError, *self._errors) as error:
            raise LinkError(str(error)) from error
