"""The requests in progress: their identity, their deadlines, and waiting for them to end."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from operator import attrgetter
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from baton.errors import BatonError, OverloadedError, UnavailableError
from baton.router.api import limits
from baton.router.api.failures import DeadlineError
from baton.router.api.fields import Fields
from baton.router.api.pacing import off_loop_if_large
from baton.router.api.reply import Reply

T = TypeVar("T")

REQUEST_ID = "x-request-id"
DRAINING = "the router is shutting down"

_PLAIN = re.compile(r"[A-Za-z0-9_.:/=+-]{1,128}")
_Timeout = Annotated[float, Meta(gt=0, le=10**7)]


class RequestContext:
    """What the front end knows of one HTTP or gRPC request, from its arrival to its line in the access log."""

    def __init__(self, headers: Mapping[str, Any]) -> None:
        self.request_id = _plain(headers.get(REQUEST_ID)) or secrets.token_hex(16)
        self.traceparent = _plain(headers.get("traceparent"))
        self.size = 0  # of the body so far, in bytes
        self.has_body = False  # all of it
        self.interruption: BatonError | None = None
        self.reply: Reply | None = None  # once the body has been turned into prompts
        self.late_status = 0  # of a failure after the response's own status was sent
        self.deadline = asyncio.timeout(None)
        self.allowed_s: float | None = None
        self.began = time.monotonic()
        self._arrived = asyncio.get_running_loop().time()

    async def work(self, work: Callable[[], T]) -> T:
        return await off_loop_if_large(work, self.size)

    def limit(self, seconds: float | None) -> None:
        """The shortest limit applies, counted from the request's arrival."""
        if seconds is not None and (self.allowed_s is None or seconds < self.allowed_s):
            self.allowed_s = seconds
            self.deadline.reschedule(self._arrived + seconds)

    def interrupt(self, error: BatonError) -> None:
        """End an admitted request with this error, from another task."""
        if not self.deadline.expired():
            self.interruption = error
            self.deadline.reschedule(0)

    def read_timeout(self, request: Fields) -> None:
        self.limit(request.take("timeout", _Timeout))

    def answered(self) -> None:
        """The reply is complete, so no deadline may spoil it while it is sent."""
        self.deadline.reschedule(None)


def _plain(offered: object) -> str:
    """A client's value if it is safe to repeat in a header or a log, and otherwise nothing."""
    return offered if isinstance(offered, str) and _PLAIN.fullmatch(offered) else ""


def _past_deadline(context: RequestContext) -> DeadlineError:
    return DeadlineError(f"the request did not finish within {context.allowed_s:g} s")


class Traffic:
    def __init__(self, timeout_s: float | None) -> None:
        self.draining = False
        self._timeout_s = timeout_s
        self._running = 0
        self._with_large_bodies: set[RequestContext] = set()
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
                raise context.interruption or _past_deadline(context) from None
            raise
        finally:
            self._with_large_bodies.discard(context)
            self._running -= 1
            if not self._running:
                self._idle.set()

    def count_body(self, context: RequestContext, size: int, *, is_whole: bool) -> None:
        """Note that `size` bytes of an admitted request have come. Refuses it if too many large bodies are held.

        Only bytes that have come count, so that announcing a large body reserves nothing.
        """
        context.size, context.has_body = size, is_whole
        if size <= limits.LARGE_BODY_BYTES:
            return
        held = self._with_large_bodies = {other for other in self._with_large_bodies if other.reply is None} | {context}
        problem = f"the router is reading its limit of {limits.MAX_LARGE_BODIES_BYTES // 2**20} MiB of large requests"
        while sum(other.size for other in held) > limits.MAX_LARGE_BODIES_BYTES:
            # Otherwise a few clients that never finish their bodies would keep everyone's long prompts out.
            slowest = min((other for other in held if not other.has_body), key=attrgetter("began"), default=context)
            if slowest is context or time.monotonic() - slowest.began < limits.LARGE_BODY_GRACE_SECONDS:
                raise OverloadedError(problem)
            held.remove(slowest)
            slowest.interrupt(OverloadedError(f"{problem}, and this one has been arriving for longest"))

    async def drain(self, timeout_s: float) -> None:
        self.draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout_s)
