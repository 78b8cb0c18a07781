"""The gRPC services: inference, health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import unquote

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec.structs import asdict

from baton.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api import access_log, limits
from baton.router.api.access import ApiKeys
from baton.router.api.connections import Connections, GrpcCall
from baton.router.api.failures import RETRY_AFTER_SECONDS, TooLargeError, TooSlowError, UnauthenticatedError, explain
from baton.router.api.grpc.messages import OpenCalls, read_request, write_delta
from baton.router.api.pacing import off_loop_if_large
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.token_names import TokenNames
from baton.router.api.traffic import REQUEST_ID, RequestContext

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_HEALTH_POLL_SECONDS = 0.2
_MAX_SMALL_BYTES = 2**16
_MAX_DETAILS = 512  # characters; clients drop a status whose metadata exceeds 8 KiB


def grpc_server(service: TextService, keys: ApiKeys, connections: Connections) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[_Guard(keys)],
        options=[
            ("grpc.so_reuseport", 0),  # or a second server on the same port would silently take half the calls
            ("grpc.max_receive_message_length", limits.MAX_BODY_BYTES),
            ("grpc.server_handshake_timeout_ms", int(limits.CLIENT_SILENCE_SECONDS * 1000)),
            ("grpc.max_connection_idle_ms", int(limits.KEEP_ALIVE_SECONDS * 1000)),
        ],
    )
    inference = _Inference(service, connections)
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        # On the wire a stream of one request is a single request. This way the handler reads the bytes itself, under
        # its limits, where gRPC would wait for ever and then parse them on the event loop.
        "Generate": grpc.stream_stream_rpc_method_handler(
            inference.generate, response_serializer=pb.GenerateResponse.SerializeToString
        ),
        "GetCluster": grpc.unary_unary_rpc_method_handler(
            inference.get_cluster, pb.GetClusterRequest.FromString, pb.GetClusterResponse.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_INFERENCE, methods)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    reflection.enable_server_reflection([_INFERENCE, _HEALTH, reflection.SERVICE_NAME], server)
    return server


class _Guard(grpc.aio.ServerInterceptor):
    """Checks each call's key, and keeps large messages from the methods that parse theirs on the event loop."""

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if not method.startswith(f"/{_HEALTH}/"):
            try:
                self._keys.check(dict(handler_call_details.invocation_metadata).get("authorization"))
            except UnauthenticatedError as error:
                return grpc.stream_stream_rpc_method_handler(partial(_refuse_key, method, str(error)))
        handler = await continuation(handler_call_details)
        if handler and handler.request_deserializer:
            return handler._replace(request_deserializer=partial(_parse_small, handler.request_deserializer))
        return handler


def _parse_small(parse: Callable[[bytes], Any], data: bytes) -> Any:
    if len(data) > _MAX_SMALL_BYTES:
        raise TooLargeError("request", f"is larger than this method's limit of {_MAX_SMALL_BYTES} bytes")
    return parse(data)


async def _refuse_key(method: str, reason: str, requests: Any, rpc: ServicerContext) -> None:
    access_log.record(_new_context(rpc), "grpc", "unknown", "UNAUTHENTICATED", _peer(rpc), method)
    await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, reason)


def _new_context(rpc: ServicerContext) -> RequestContext:
    return RequestContext(dict(rpc.invocation_metadata() or ()))


def _peer(rpc: ServicerContext) -> str:
    """The client's host and port. gRPC gives them as a URI, such as ipv4:127.0.0.1:40000."""
    return unquote(rpc.peer().partition(":")[2])


class _Inference:
    def __init__(self, service: TextService, connections: Connections) -> None:
        self._service = service
        self._connections = connections
        self._names = TokenNames(service.tokenizer)

    async def generate(self, requests: Any, rpc: ServicerContext) -> None:
        context, peer, status = _new_context(rpc), _peer(rpc), None
        try:
            await rpc.send_initial_metadata([(REQUEST_ID, context.request_id)])
            async with self._service.traffic.admit(context):
                await self._generate(rpc, context, peer)
            status = grpc.StatusCode.OK
        except (_ClientLeftError, grpc.aio.BaseError):
            pass
        except Exception as error:
            failure = explain(error, context.request_id)
            status = failure.grpc_status
            trailers = (("retry-after", RETRY_AFTER_SECONDS),) if failure.is_temporary else ()
            await rpc.abort(status, failure.message[:_MAX_DETAILS], trailers)
        finally:
            status = status or _why_it_left(rpc)
            access_log.record(context, "grpc", "Generate", status.name, peer, f"/{_INFERENCE}/Generate")

    async def get_cluster(self, request: pb.GetClusterRequest, rpc: ServicerContext) -> pb.GetClusterResponse:
        service = self._service
        trouble = service.trouble()
        access_log.record(_new_context(rpc), "grpc", "GetCluster", "OK", _peer(rpc), f"/{_INFERENCE}/GetCluster")
        return pb.GetClusterResponse(
            workers=[pb.Worker(**asdict(worker)) for worker in service.backend.workers()],
            decisions=[pb.Served(**asdict(served)) for served in service.backend.decisions()],
            model=service.model_name,
            ready=trouble is None,
            trouble=trouble,
        )

    async def _generate(self, rpc: ServicerContext, context: RequestContext, peer: str) -> None:
        data = await _receive(rpc)
        self._service.traffic.count_body(context, len(data))
        task = asyncio.current_task()
        assert task is not None
        call = GrpcCall(int(peer.rpartition(":")[2] or 0), task.cancel)
        with self._connections.busy_grpc(call):
            context.reply = await read_request(data, self._service, context)
            del data  # it may be large, and the reply long
            await self._send(context.reply, rpc, context, call)

    async def _send(self, reply: Reply, rpc: ServicerContext, context: RequestContext, call: GrpcCall) -> None:
        unfinished = len(reply.choices)
        open_calls: OpenCalls = {}
        async with aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                if delta.echo:
                    write = partial(write_delta, delta, self._names, open_calls)
                    response = await off_loop_if_large(write, delta.logprob_count())
                else:
                    response = write_delta(delta, self._names, open_calls)
                unfinished -= delta.finish_reason is not None
                if not unfinished:
                    context.answered()
                    response.usage.CopyFrom(pb.Usage(**asdict(reply.usage())))
                    response.baton.CopyFrom(pb.Served(**asdict(reply.served)))
                try:
                    call.waiting_since = monotonic()
                    await rpc.write(response)
                    call.waiting_since = None
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise _ClientLeftError from None


async def _receive(rpc: ServicerContext) -> bytes:
    try:
        async with asyncio.timeout(limits.GRPC_REQUEST_SECONDS):
            data = await rpc.read()
    except TimeoutError:
        raise TooSlowError("request", f"did not arrive within {limits.GRPC_REQUEST_SECONDS:g} s") from None
    if not isinstance(data, bytes):  # the call was cancelled, or gRPC has refused a message that is too large
        raise RequestError("request", "did not arrive")
    return data


class _ClientLeftError(Exception):
    pass


def _why_it_left(rpc: ServicerContext) -> grpc.StatusCode:
    """gRPC cancels the handler in both cases. A client's clock runs a little ahead, since it started first."""
    remaining = rpc.time_remaining()
    return (
        grpc.StatusCode.DEADLINE_EXCEEDED if remaining is not None and remaining < 0.05 else grpc.StatusCode.CANCELLED
    )


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, service: TextService) -> None:
        self._service = service

    async def Check(self, request: Any, rpc: ServicerContext) -> Any:
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            await rpc.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(self, request: Any, rpc: ServicerContext) -> None:
        reported = None
        while True:
            if (status := self._status(request.service)) != reported:
                await rpc.write(health_pb2.HealthCheckResponse(status=status))
                reported = status
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _status(self, name: str) -> str:
        if name not in ("", _INFERENCE):
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._service.trouble() else "SERVING"
