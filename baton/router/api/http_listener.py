"""Accepts HTTP connections, and hands each to aiohttp once it has sent a request, or a good part of one.

An event loop's own server accepts until no descriptor is left, and sets up TLS and a parser for every silent socket.
"""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from baton.router.api import limits
from baton.router.api.connections import CHECK_INTERVAL_S, Connections, HttpConnection
from baton.router.api.paced_reads import PacedProtocol, ReadQueue
from baton.router.api.unfinished_request import PEEK_BYTES, is_unfinished, timeout_response

_ACCEPTS_PER_TURN = 64
_HAND_OVERS_PER_TURN = 16  # each may be a TLS handshake


class HttpListener:
    def __init__(
        self,
        listener: socket.socket,
        connections: Connections,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._connections = connections
        self._new_protocol = new_protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._readable: deque[HttpConnection] = deque()  # waiting for their turn to be handed over
        self._reads = ReadQueue()

    async def run(self) -> NoReturn:
        self._listener.setblocking(False)
        while True:
            await self._until_a_client_waits()
            if not self._accept_some():
                await asyncio.sleep(CHECK_INTERVAL_S)  # clients wait in the backlog while idle connections are shed

    async def _until_a_client_waits(self) -> None:
        readable = asyncio.Event()
        self._loop.add_reader(self._listener.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self._listener.fileno())

    def _accept_some(self) -> bool:
        """Returns whether there are descriptors for more."""
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, (host, port, *_) = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                break
            except OSError:
                return False
            peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self._await_input(self._connections.accept(client, peer))
            if self._connections.is_reserved(client.fileno()):
                return False
        return True

    def _await_input(self, connection: HttpConnection) -> None:
        def close() -> None:
            self._loop.remove_reader(connection.descriptor)
            with suppress(OSError), connection.socket as client:
                if connection.peeked:
                    client.recv(PEEK_BYTES, socket.MSG_DONTWAIT)  # closing with unread input would reset the connection
                    client.send(timeout_response(), socket.MSG_DONTWAIT)

        def on_readable() -> None:
            self._loop.remove_reader(connection.descriptor)
            connection.close = connection.socket.close
            if not self._readable:
                self._loop.call_soon(self._hand_over_some)
            self._readable.append(connection)

        connection.close = close
        self._loop.add_reader(connection.descriptor, on_readable)

    def _hand_over_some(self) -> None:
        for _ in range(min(len(self._readable), _HAND_OVERS_PER_TURN)):
            connection = self._readable.popleft()
            data = _peek(connection.socket)
            if not data:
                connection.close()
            elif not self._tls and len(data) > connection.peeked and is_unfinished(data):  # no growth means it has left
                self._wait_for_more(connection, len(data))
            else:
                task = self._loop.create_task(self._hand_over(connection))
                # Scheduled, so that the task has begun and the loop owns the socket by the time it is cancelled.
                connection.close = partial(self._loop.call_soon, task.cancel)
        if self._readable:
            self._loop.call_soon(self._hand_over_some)

    def _wait_for_more(self, connection: HttpConnection, peeked: int) -> None:
        if not connection.peeked:
            connection.wait_for_client(limits.CLIENT_SILENCE_SECONDS)
        connection.peeked = peeked
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, peeked + 1)
        self._await_input(connection)

    async def _hand_over(self, connection: HttpConnection) -> None:
        with suppress(OSError):  # the client left, or failed the TLS handshake; the loop has closed its socket
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            transport, _ = await self._loop.connect_accepted_socket(
                lambda: PacedProtocol(self._new_protocol(), self._reads), connection.socket, ssl=self._tls
            )
            connection.transport = transport
            connection.close = connection.transport.abort


def _peek(client: socket.socket) -> bytes:
    try:
        return client.recv(PEEK_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError:
        return b""
