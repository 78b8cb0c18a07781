"""Limits how much HTTP input is parsed in one turn of the event loop, over all connections.

The loop would read every ready socket before it relays another token: thousands of requests that come at one moment,
or 40,000 one-byte chunks in a single read.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import cast

from baton.router.api.pacing import TURN_S

_READ_BYTES = 2**14
_READS_PER_TURN = 32  # each may begin a request, whose cost comes in a later turn


class ReadQueue:
    """The connections whose input waits for a later turn."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(_READ_BYTES))  # shared, since each read is copied out at once
        self._waiting: deque[PacedProtocol] = deque()
        self._reads = 0
        self._turn_began = 0.0

    def add(self, protocol: "PacedProtocol") -> None:
        self._waiting.append(protocol)
        self._deliver()

    def _deliver(self) -> None:
        if self._waiting and not self._reads:
            self._turn_began = monotonic()
            asyncio.get_running_loop().call_soon(self._next_turn)
        while self._waiting and (not self._reads or self._has_room()):
            self._reads += 1
            self._waiting.popleft().deliver()

    def _has_room(self) -> bool:
        return self._reads < _READS_PER_TURN and monotonic() - self._turn_began < TURN_S

    def _next_turn(self) -> None:
        self._reads = 0
        self._deliver()


class PacedProtocol(asyncio.BufferedProtocol):
    """Stands between a transport and `protocol`. The transport is paused while its input waits in the queue."""

    _transport: asyncio.Transport

    def __init__(self, protocol: asyncio.Protocol, queue: ReadQueue) -> None:
        self._protocol = protocol
        self._queue = queue
        self._held = b""
        self._has_paused = False

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._queue.buffer

    def buffer_updated(self, nbytes: int) -> None:
        is_queued = bool(self._held)  # the protocol may have resumed the transport
        self._held += self._queue.buffer[:nbytes]
        if not is_queued:
            self._queue.add(self)
        if self._held:
            self._has_paused = True
            self._transport.pause_reading()

    def deliver(self) -> None:
        data, self._held = self._held, b""
        if self._transport.is_closing():
            return
        if self._has_paused:  # first, so that the protocol can pause it for its own reasons
            self._has_paused = False
            self._transport.resume_reading()
        self._protocol.data_received(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._protocol.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
