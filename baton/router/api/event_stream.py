"""A response of server-sent events."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from baton.router.api.traffic import REQUEST_ID

T = TypeVar("T")

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class ClientLeftError(Exception):
    """Distinct from a connection error inside the backend, which the client must hear of."""


class EventStream:
    def __init__(self, request: web.Request, request_id: str) -> None:
        self.response = web.StreamResponse(headers={**_HEADERS, REQUEST_ID: request_id})
        self._request = request
        self._transport: asyncio.Transport | None = None  # once the headers have announced chunks

    async def send(self, data: bytes) -> None:
        """Waits while the client is behind, so that a slow reader's reply is not buffered here."""
        try:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            await self.response.write(data)
        except ConnectionError:
            raise ClientLeftError from None
        if self.response.headers.get("Transfer-Encoding") == "chunked":  # not under HTTP/1.0
            self._transport = self._request.transport

    def send_now(self, events_of: Callable[[T], bytes], item: T) -> bool:
        """Sends the item's events if the stream is open and all before them has left this process. Says whether it did.

        aiohttp has no write that can be called outside a task.
        """
        transport = self._transport
        if transport is None or transport.get_write_buffer_size() or transport.is_closing():
            return False
        if data := events_of(item):
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True
