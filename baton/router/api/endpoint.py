"""Answers one HTTP request for generated text, whole or as server-sent events, in any API's layout."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from baton.router.api.choice import Delta
from baton.router.api.event_stream import ClientLeftError, EventStream
from baton.router.api.failures import Failure, explain
from baton.router.api.fields import Fields
from baton.router.api.pacing import off_loop_if_large
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.traffic import REQUEST_ID, RequestContext

Json = dict[str, Any]
Frame = tuple[bytes, bytes]  # the bytes before and after the text in an event

encode = msgspec.json.Encoder().encode


def named_event(body: Json) -> bytes:
    """A server-sent event whose name is its type."""
    return b"event: %b\ndata: %b\n\n" % (body["type"].encode(), encode(body))


def frame_of(event: bytes) -> Frame:
    """Cuts an event at its last empty string, so that the bytes around each token's text are encoded only once."""
    before, _, after = event.rpartition(b'""')
    return before, after


class Endpoint(ABC):
    """One request of one API: reads it for the service, and lays its reply out."""

    reply: Reply

    def __init__(self, service: TextService, context: RequestContext) -> None:
        self.service = service
        self.context = context
        self.stream = False

    @abstractmethod
    async def start(self, request: Fields) -> None:
        """Sets `stream` and `reply`."""

    @abstractmethod
    def whole(self, totals: list[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> bytes:
        """Called for every token, so it must be quick. May be empty, except for the first delta."""

    @abstractmethod
    def last_events(self) -> bytes:
        """What follows the last delta's events."""

    @abstractmethod
    def failure_events(self, failure: Failure) -> bytes: ...

    def reports_in_stream(self, error: Exception) -> bool:
        """Whether clients expect this refusal as events, although it could still have its own status."""
        return False


async def respond(
    endpoint: Endpoint, request: web.Request, read_body: Callable[[], Awaitable[Fields]]
) -> web.StreamResponse:
    """A failure that comes before the response has begun is raised."""
    context = endpoint.context
    stream = EventStream(request, context.request_id)
    try:
        async with endpoint.service.traffic.admit(context):
            await endpoint.start(await read_body())
            context.reply = endpoint.reply
            if not endpoint.stream:
                return await _send_whole(endpoint, request)
            await _send_events(endpoint, stream)
    except ClientLeftError:
        raise
    except Exception as error:
        if not stream.response.prepared and not endpoint.reports_in_stream(error):
            raise
        failure = explain(error, context.request_id)
        context.late_status = failure.http_status
        with suppress(ClientLeftError):
            await stream.send(endpoint.failure_events(failure))
    return stream.response


async def _send_whole(endpoint: Endpoint, request: web.Request) -> web.StreamResponse:
    """The body is written here, and not after the handler returns, so that draining waits for it."""
    totals = await endpoint.reply.whole()
    endpoint.context.answered()
    body = await off_loop_if_large(lambda: encode(endpoint.whole(totals)), sum(map(Delta.logprob_count, totals)))
    headers = {REQUEST_ID: endpoint.context.request_id}
    response = web.Response(body=body, content_type="application/json", headers=headers)
    try:
        await response.prepare(request)
        await response.write_eof()
    except ConnectionError:
        raise ClientLeftError from None
    return response


async def _send_events(endpoint: Endpoint, stream: EventStream) -> None:
    async with aclosing(endpoint.reply.deltas(partial(stream.send_now, endpoint.events))) as deltas:
        async for delta in deltas:
            size = delta.logprob_count() if delta.echo else 0
            if data := await off_loop_if_large(partial(endpoint.events, delta), size):
                await stream.send(data)
    endpoint.context.answered()
    await stream.send(endpoint.last_events())
