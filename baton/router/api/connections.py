"""Keeps idle and slow clients from using up the router's file descriptors, on all three of its ports."""

import asyncio
import logging
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import NoReturn

from prometheus_client import Counter

from baton.errors import OverloadedError
from baton.router.api import limits
from baton.router.api.descriptors import LibrarySocket, open_among, open_file_limit
from baton.router.api.pacing import paced

logger = logging.getLogger(__name__)

CLOSED = Counter("baton_connections_closed", "Connections that the router closed while they were idle", ["reason"])

TOO_MANY_IDLE_CALLS = "the router has too many idle calls, and this was the oldest"
CHECK_INTERVAL_S = 0.1
_SWEEP_INTERVAL_S = 1.0
_WARNING_INTERVAL_S = 60.0
_GRACE_S = 0.25  # for a new connection to show what it is, before it may be shed
_STALLED_S = 2.0  # a reader that is stuck for this long gives way when a new request needs its descriptor
_DESCRIPTORS_PER_POLL = 1024


class HttpConnection:
    def __init__(self, client: socket.socket, peer: str) -> None:
        self.socket = client
        self.peer = peer
        self.descriptor = client.fileno()
        self.transport: asyncio.Transport | None = None  # once the listener has handed the connection to aiohttp
        self.close: Callable[[], object] = client.close  # the listener replaces it as the connection is set up
        self.waiting_since: float | None = monotonic()  # for the client; None while the client waits for us
        self.patience_s = limits.CLIENT_SILENCE_SECONDS
        self.peeked = 0  # bytes of an unfinished first request, which are still in the kernel's buffer
        self._unsent = 0

    def wait_for_client(self, patience_s: float) -> None:
        self.waiting_since, self.patience_s = monotonic(), patience_s

    def watch_reader(self) -> None:
        """A reply waits for the client if its unsent bytes have not changed since the last call."""
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        if not unsent or unsent != self._unsent:
            self.waiting_since = None
        elif self.waiting_since is None:
            self.wait_for_client(limits.CLIENT_SILENCE_SECONDS)
        self._unsent = unsent


class GrpcCall:
    def __init__(self, peer_port: int, close: Callable[[], object]) -> None:
        self.peer_port = peer_port
        self.close = close
        self.waiting_since: float | None = None  # for the client to take a response
        self.patience_s = limits.CLIENT_SILENCE_SECONDS


class Connections:
    """A connection is busy while a request on it is being answered. Otherwise it is idle, however much it has sent.

    A reserve of descriptors stays free for workers' links and for files. When the reserve is touched, the port with
    the most idle connections loses those that have been idle longest.
    """

    def __init__(self, worker_descriptors: Callable[[], Collection[int]]) -> None:
        self.library_ports: set[int] = set()  # where gRPC and ZMQ listen
        self._worker_descriptors = worker_descriptors
        self._limit = open_file_limit()
        self._reserve = min(64, self._limit // 16)
        self._http: dict[int, HttpConnection] = {}
        self._busy_http: set[HttpConnection] = set()
        # gRPC spells a peer's host differently from the kernel, so only the peer's port identifies a connection.
        self._grpc_calls: dict[int, set[GrpcCall]] = {}
        self._idle_grpc_calls: dict[Callable[[], object], None] = {}  # how to close each, oldest first
        self._library_idle_since: dict[LibrarySocket, float] = {}
        self._next_warning = 0.0

    def accept(self, client: socket.socket, peer: str) -> HttpConnection:
        connection = self._http[client.fileno()] = HttpConnection(client, peer)
        return connection

    def find(self, transport: asyncio.BaseTransport) -> HttpConnection:
        return self._http[transport.get_extra_info("socket").fileno()]

    def is_reserved(self, descriptor: int) -> bool:
        """The kernel hands out the lowest free number, so getting one of these means that few are left."""
        return descriptor >= self._limit - self._reserve

    def begin_reply(self, connection: HttpConnection) -> None:
        """The whole request has come. Raises OverloadedError if too many connections are busy."""
        self._check_room()
        self._busy_http.add(connection)
        connection.waiting_since = None

    def end_request(self, connection: HttpConnection) -> None:
        self._busy_http.discard(connection)
        connection.wait_for_client(limits.KEEP_ALIVE_SECONDS)

    @contextmanager
    def idle_grpc(self, close: Callable[[], object]) -> Iterator[None]:
        """One connection can carry any number of calls, so idle calls have a limit of their own."""
        idle = self._idle_grpc_calls
        idle[close] = None
        if len(idle) > limits.MAX_IDLE_GRPC_CALLS:
            close_oldest = next(iter(idle))
            del idle[close_oldest]
            close_oldest()
            CLOSED.labels("shed").inc()
        try:
            yield
        finally:
            idle.pop(close, None)

    @contextmanager
    def busy_grpc(self, call: GrpcCall) -> Iterator[None]:
        if call.peer_port not in self._grpc_calls:
            self._check_room()
        calls = self._grpc_calls.setdefault(call.peer_port, set())
        calls.add(call)
        try:
            yield
        finally:
            calls.remove(call)
            if not calls:
                del self._grpc_calls[call.peer_port]

    async def shed_idle(self) -> NoReturn:
        reserved = range(self._limit - self._reserve, self._limit)
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            if open_among(reserved):
                began = monotonic()
                await self._make_room()
                await asyncio.sleep(monotonic() - began)  # under a high limit, counting descriptors takes a while

    async def close_expired(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            async for connection in paced(list(self._http.values())):
                if connection.socket.fileno() < 0:
                    self._forget(connection)
                    continue
                if connection in self._busy_http:
                    connection.watch_reader()
                self._close_after(connection, connection.patience_s, "timeout")
            for call in self._all_grpc_calls():
                self._close_after(call, call.patience_s, "timeout")

    def close_unused(self) -> None:
        """Close the connections that aiohttp has not been given, and so will not close."""
        for connection in self._http.values():
            if connection.transport is None and connection.socket.fileno() >= 0:
                connection.close()

    def _forget(self, connection: HttpConnection) -> None:
        if self._http.get(connection.descriptor) is connection:  # a newer connection may have its number
            del self._http[connection.descriptor]

    def _all_grpc_calls(self) -> list[GrpcCall]:
        return [call for calls in self._grpc_calls.values() for call in calls]

    def _close_after(self, client: HttpConnection | GrpcCall, seconds: float, reason: str) -> bool:
        if client.waiting_since is None or monotonic() - client.waiting_since < seconds:
            return False
        client.waiting_since = None
        client.close()
        CLOSED.labels(reason).inc()
        return True

    def _check_room(self) -> None:
        """Busy connections cannot be shed, so they must leave room to accept a client and tell it to come back."""
        busy = len(self._busy_http) + len(self._grpc_calls) + len(self._worker_descriptors())
        if busy < self._limit - 3 * self._reserve:
            return
        clients: list[HttpConnection | GrpcCall] = [*self._busy_http, *self._all_grpc_calls()]
        if not any(self._close_after(client, _STALLED_S, "shed") for client in clients):
            raise OverloadedError(f"the router's limit of {self._limit} open files leaves no room for another request")

    async def _make_room(self) -> None:
        in_use: set[int] = set()
        async for start in paced(range(0, self._limit, _DESCRIPTORS_PER_POLL)):
            in_use |= open_among(range(start, min(start + _DESCRIPTORS_PER_POLL, self._limit)))
        if len(in_use) <= self._limit - self._reserve:
            return
        if monotonic() >= self._next_warning:
            self._next_warning = monotonic() + _WARNING_INTERVAL_S
            logger.warning("near the limit of %d open files: closing the connections idle longest", self._limit)
        queues = [self._idle_http(), *await self._idle_in_libraries(in_use)]
        async for _ in paced(range(len(in_use) - self._limit * 3 // 4)):
            longest = max(queues, key=len)
            if not longest or not self._shed(longest.popleft()):
                return

    def _idle_http(self) -> deque[HttpConnection | LibrarySocket]:
        idle = [each for each in self._http.values() if each not in self._busy_http and each.socket.fileno() >= 0]
        return deque(sorted(idle, key=lambda connection: connection.waiting_since or 0.0))

    async def _idle_in_libraries(self, in_use: set[int]) -> list[deque[HttpConnection | LibrarySocket]]:
        """A queue for each port. The libraries do not say how long a connection is idle, so count from first sight."""
        ours = {descriptor for descriptor, connection in self._http.items() if connection.socket.fileno() >= 0}
        known, now = self._library_idle_since, monotonic()
        idle_since: dict[LibrarySocket, float] = {}
        async for descriptor in paced(sorted(in_use - ours)):
            found = LibrarySocket.at(descriptor)
            if found and found.local_port in self.library_ports and not self._is_busy(found):
                idle_since[found] = known.get(found, now)
        self._library_idle_since = idle_since
        by_port: defaultdict[int, deque[HttpConnection | LibrarySocket]] = defaultdict(deque)
        for found in sorted(idle_since, key=idle_since.__getitem__):
            by_port[found.local_port].append(found)
        return list(by_port.values())

    def _is_busy(self, connection: LibrarySocket) -> bool:
        return connection.peer_port in self._grpc_calls or connection.descriptor in self._worker_descriptors()

    def _shed(self, connection: HttpConnection | LibrarySocket) -> bool:
        """Close it, unless it has become busy since it was listed. Returns False if it is too new to judge."""
        if isinstance(connection, HttpConnection):
            if connection in self._busy_http or connection.waiting_since is None or connection.socket.fileno() < 0:
                return True
            return self._close_after(connection, _GRACE_S, "shed")
        if monotonic() - self._library_idle_since[connection] < _GRACE_S:
            return False
        if not self._is_busy(connection):
            connection.close()
            CLOSED.labels("shed").inc()
        return True
