"""What every gRPC call passes before its handler: the check of its key, and the limits on size and on idle calls."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2

from baton.router.api import access_log
from baton.router.api.access import ApiKeys
from baton.router.api.connections import TOO_MANY_IDLE_CALLS, Connections
from baton.router.api.failures import TooLargeError, UnauthenticatedError
from baton.router.api.traffic import RequestContext

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

_MAX_SMALL_BYTES = 2**16


def new_context(rpc: ServicerContext) -> RequestContext:
    return RequestContext(dict(rpc.invocation_metadata() or ()))


def peer_of(rpc: ServicerContext) -> str:
    """The client's host and port. gRPC gives them as a URI, such as ipv4:127.0.0.1:40000."""
    return unquote(rpc.peer().partition(":")[2])


class Guard(grpc.aio.ServerInterceptor):
    """A method with no deserializer reads its own bytes, and applies its own limits. The others are small methods."""

    def __init__(self, keys: ApiKeys, connections: Connections) -> None:
        self._keys = keys
        self._connections = connections

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if not method.startswith(f"/{HEALTH}/"):
            try:
                self._keys.check(dict(handler_call_details.invocation_metadata).get("authorization"))
            except UnauthenticatedError as error:
                return grpc.stream_stream_rpc_method_handler(partial(_refuse_key, method, str(error)))
        handler = await continuation(handler_call_details)
        if not handler or not handler.request_deserializer:
            return handler
        # On the wire every call is two streams. As a unary method, gRPC would wait for its request without a limit.
        return grpc.stream_stream_rpc_method_handler(
            partial(self._run_small_method, handler),
            partial(_parse_small, handler.request_deserializer),
            handler.response_serializer,
        )

    async def _run_small_method(self, handler: Any, requests: Any, rpc: ServicerContext) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                with self._connections.idle_grpc(partial(deadline.reschedule, 0)), suppress(grpc.aio.InternalError):
                    await _call(handler, requests, rpc)
        except TimeoutError:
            await rpc.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, TOO_MANY_IDLE_CALLS)
        except TooLargeError as error:
            await rpc.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))


async def _call(handler: Any, requests: Any, rpc: ServicerContext) -> None:
    if handler.request_streaming:
        async for response in handler.stream_stream(requests, rpc):
            await rpc.write(response)
    elif (request := await rpc.read()) is grpc.aio.EOF:
        await rpc.abort(grpc.StatusCode.INVALID_ARGUMENT, "request: did not arrive")
    elif handler.response_streaming:
        await handler.unary_stream(request, rpc)
    else:
        await rpc.write(await handler.unary_unary(request, rpc))


def _parse_small(parse: Callable[[bytes], Any], data: bytes) -> Any:
    """This runs on the event loop."""
    if len(data) > _MAX_SMALL_BYTES:
        raise TooLargeError("request", f"is larger than this method's limit of {_MAX_SMALL_BYTES} bytes")
    return parse(data)


async def _refuse_key(method: str, reason: str, requests: Any, rpc: ServicerContext) -> None:
    access_log.record(new_context(rpc), "grpc", "unknown", "UNAUTHENTICATED", peer_of(rpc), method)
    await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
