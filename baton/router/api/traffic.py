"""The requests in progress: their identity, their deadlines, and waiting for them to end."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, TypeVar

from msgspec import Meta
from prometheus_client import Counter

from baton.errors import UnavailableError
from baton.router.api.failures import DeadlineError
from baton.router.api.fields import Fields

T = TypeVar("T")

REQUEST_ID = "x-request-id"
DRAINING = "the router is shutting down"
RESPONSES = Counter("baton_responses", "Requests that have ended, by their outcome", ["door", "handler", "status"])

_PLAIN = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")
_INLINE_BYTES = 2048  # about a millisecond of tokenising
_Timeout = Annotated[float, Meta(gt=0, le=10**7)]


async def off_loop_if_large(work: Callable[[], T], size: int) -> T:
    """In a thread, if so many bytes or tokens would hold up other streams."""
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)


class RequestContext:
    """One request, through either server."""

    def __init__(self, headers: Mapping[str, Any]) -> None:
        self.request_id = _plain(headers.get(REQUEST_ID)) or secrets.token_hex(16)
        self.traceparent = _plain(headers.get("traceparent"))
        self.size = 0  # of the body, in bytes
        self.late_status = 0  # of a failure after the response's own status was sent
        self.deadline = asyncio.timeout(None)
        self.allowed_s: float | None = None
        self._arrived = asyncio.get_running_loop().time()

    async def work(self, work: Callable[[], T]) -> T:
        return await off_loop_if_large(work, self.size)

    def limit(self, seconds: float | None) -> None:
        """The shortest limit applies, counted from the request's arrival."""
        if seconds is not None and (self.allowed_s is None or seconds < self.allowed_s):
            self.allowed_s = seconds
            self.deadline.reschedule(self._arrived + seconds)

    def read_timeout(self, request: Fields) -> None:
        self.limit(request.take("timeout", _Timeout))

    def answered(self) -> None:
        """The reply is complete, so no deadline may spoil it while it is sent."""
        self.deadline.reschedule(None)


def _plain(offered: object) -> str:
    """A client's value if it is safe to repeat in a header or a log, and otherwise nothing."""
    return offered if isinstance(offered, str) and _PLAIN.fullmatch(offered) else ""


class Traffic:
    def __init__(self, timeout_s: float | None) -> None:
        self.draining = False
        self._timeout_s = timeout_s
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def admit(self, context: RequestContext) -> AsyncIterator[None]:
        """At the deadline, what runs inside is cancelled and DeadlineError is raised."""
        if self.draining:
            raise UnavailableError(DRAINING)
        self._running += 1
        self._idle.clear()
        try:
            async with context.deadline:
                context.limit(self._timeout_s)
                yield
        except TimeoutError:
            if context.deadline.expired():
                raise DeadlineError(f"the request did not finish within {context.allowed_s:g} s") from None
            raise
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def drain(self, timeout_s: float) -> None:
        self.draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout_s)
