"""The gRPC services: inference, health and reflection."""

import asyncio
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec import to_builtins
from msgspec.structs import asdict

from baton.errors import OverloadedError, RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api import access_log, limits
from baton.router.api.access import ApiKeys
from baton.router.api.connections import TOO_MANY_IDLE_CALLS, Connections, GrpcCall
from baton.router.api.failures import RETRY_AFTER_SECONDS, DeadlineError, TooSlowError, explain
from baton.router.api.grpc.guard import HEALTH, Guard, new_context, peer_of
from baton.router.api.grpc.messages import OpenCalls, read_request, write_delta
from baton.router.api.pacing import off_loop_if_large
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.token_names import TokenNames
from baton.router.api.traffic import REQUEST_ID, RequestContext

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH_POLL_SECONDS = 0.2
_MAX_DETAILS = 512  # characters; clients drop a status whose metadata exceeds 8 KiB


def grpc_server(service: TextService, keys: ApiKeys, connections: Connections) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[Guard(keys, connections)],
        options=[
            ("grpc.so_reuseport", 0),  # otherwise a second server on the port would silently take half the calls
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
    reflection.enable_server_reflection([_INFERENCE, HEALTH, reflection.SERVICE_NAME], server)
    return server


class _Inference:
    def __init__(self, service: TextService, connections: Connections) -> None:
        self._service = service
        self._connections = connections
        self._names = TokenNames(service.tokenizer)

    async def generate(self, requests: Any, rpc: ServicerContext) -> None:
        context, peer, status, failure = new_context(rpc), peer_of(rpc), None, None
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
        finally:
            status = status or _why_it_left(rpc)
            access_log.record(context, "grpc", "Generate", status.name, peer, f"/{_INFERENCE}/Generate")
        if failure:  # last, because it waits for a client that has stopped reading
            trailers = (("retry-after", RETRY_AFTER_SECONDS),) if failure.is_temporary else ()
            await rpc.abort(status, failure.message[:_MAX_DETAILS], trailers)

    async def get_cluster(self, request: pb.GetClusterRequest, rpc: ServicerContext) -> pb.GetClusterResponse:
        service = self._service
        trouble = service.trouble()
        access_log.record(new_context(rpc), "grpc", "GetCluster", "OK", peer_of(rpc), f"/{_INFERENCE}/GetCluster")
        return pb.GetClusterResponse(
            workers=[pb.Worker(**to_builtins(worker)) for worker in service.backend.workers()],
            decisions=[pb.Served(**asdict(served)) for served in service.backend.decisions()],
            model=service.model_name,
            ready=trouble is None,
            trouble=trouble,
        )

    async def _generate(self, rpc: ServicerContext, context: RequestContext, peer: str) -> None:
        with self._connections.idle_grpc(lambda: context.interrupt(OverloadedError(TOO_MANY_IDLE_CALLS))):
            data = await _receive(rpc)
        self._service.traffic.count_body(context, len(data), is_whole=True)
        peer_port = int(peer.rpartition(":")[2] or 0)
        call = GrpcCall(peer_port, lambda: context.interrupt(DeadlineError("the client stopped reading its reply")))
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
    """gRPC cancels the handler on a deadline too. The client's deadline falls a little before ours."""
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
