"""Tells whether a new connection's first bytes are a request that is still trickling in.

aiohttp takes about 17 KB for a request that it is reading. Left in the kernel's buffer, a slow one costs nothing more
than an idle socket.
"""

import re

from baton.router.api import limits
from baton.router.api.endpoint import encode
from baton.router.api.failures import TooSlowError, explain
from baton.router.api.openai.errors import error_body

PEEK_BYTES = 4096

_METHOD = re.compile(rb"[A-Z]{1,7}( |\Z)")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*([0-9]{1,9})[ \t]*\r\n", re.IGNORECASE)
_EXPECT = re.compile(rb"\nexpect:", re.IGNORECASE)


def is_unfinished(data: bytes) -> bool:
    """False in any doubt, and for a request that can be answered already. aiohttp does the real parsing."""
    if len(data) >= PEEK_BYTES or not _METHOD.match(data):
        return False
    if not (head := _END_OF_HEAD.search(data)):
        return True
    length = _LENGTH.search(data, 0, head.end())
    if not length or _EXPECT.search(data, 0, head.end()):
        return False
    return len(data) - head.end() < int(length[1]) <= limits.MAX_BODY_BYTES


def timeout_response() -> bytes:
    problem = f"did not arrive within {limits.CLIENT_SILENCE_SECONDS:g} s, or before its connection was needed"
    body = encode(error_body(explain(TooSlowError("request", problem), "")))
    head = b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
