"""A response of server-sent events."""

import asyncio

from aiohttp import web

from baton.router.api.traffic import REQUEST_ID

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

    def is_clear(self) -> bool:
        """Whether the stream is open, and all that was sent has left this process."""
        transport = self._transport
        return transport is not None and not transport.get_write_buffer_size() and not transport.is_closing()

    def send_now(self, data: bytes) -> None:
        """Only when it is clear. aiohttp has no write that can be called outside a task."""
        assert self._transport is not None
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
