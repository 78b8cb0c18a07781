"""Receives a request's body, within the limits on its size and on how slowly it may come."""

import asyncio
import zlib
from collections.abc import Callable, Iterator

from aiohttp import web

from baton.errors import RequestError
from baton.router.api import limits
from baton.router.api.failures import TooLargeError, TooSlowError
from baton.router.api.pacing import paced

_INFLATED_PIECE_BYTES = 2**18
_MALFORMED = "is cut short, or is not encoded as its headers say"


async def receive_body(request: web.Request, on_progress: Callable[[int], None]) -> bytearray:
    """`on_progress` is given the size so far, now and then. aiohttp's `read` would keep the body to the reply's end."""
    _check_size(request.content_length or 0)
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise RequestError("body", "its Content-Encoding must be gzip or deflate, if it has one")
    inflater = None if encoding == "identity" else _Inflater()
    body, received, reported = bytearray(), 0, 0
    try:
        async with asyncio.timeout(limits.CLIENT_SILENCE_SECONDS) as deadline:
            async for data in request.content.iter_any():
                received += len(data)
                async for piece in paced(inflater.inflate(data) if inflater else [data]):
                    body += piece
                    size = max(received, len(body))
                    _check_size(size)
                    if size - reported >= limits.BODY_PROGRESS_BYTES:
                        reported = size
                        on_progress(size)
                        deadline.reschedule(asyncio.get_running_loop().time() + limits.CLIENT_SILENCE_SECONDS)
    except TimeoutError:
        pace = f"{limits.BODY_PROGRESS_BYTES // 1024} KiB in {limits.CLIENT_SILENCE_SECONDS:g} s"
        raise TooSlowError("body", f"came more slowly than the limit of {pace}") from None
    except (web.RequestPayloadError, ConnectionError, zlib.error):
        raise RequestError("body", _MALFORMED) from None
    if inflater and not inflater.is_complete():
        raise RequestError("body", _MALFORMED)
    return body


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise TooLargeError("body", f"is larger than the limit of {limits.MAX_BODY_BYTES // 2**20} MiB")


class _Inflater:
    """aiohttp could do this, but it goes on inflating a body that has been refused, on the event loop."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(32 + zlib.MAX_WBITS)  # takes a gzip or a zlib header

    def inflate(self, data: bytes) -> Iterator[bytes]:
        while True:
            piece = self._zlib.decompress(data, _INFLATED_PIECE_BYTES)
            if self._zlib.unused_data:
                raise zlib.error("data follows the end")
            yield piece
            data = self._zlib.unconsumed_tail
            if not data and len(piece) < _INFLATED_PIECE_BYTES:
                return

    def is_complete(self) -> bool:
        return self._zlib.eof
