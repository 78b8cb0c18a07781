"""The gRPC services: inference, health and reflection."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec.structs import asdict

from baton.proto import inference_pb2 as pb
from baton.proto import inference_pb2_grpc
from baton.router.api.access import ApiKeys
from baton.router.api.failures import RETRY_AFTER_SECONDS, UnauthenticatedError, explain
from baton.router.api.grpc.messages import read_request, write_delta
from baton.router.api.limits import MAX_BODY_BYTES
from baton.router.api.service import TextService
from baton.router.api.token_names import TokenNames
from baton.router.api.traffic import REQUEST_ID, RESPONSES, RequestContext, off_loop_if_large

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_HEALTH_POLL_SECONDS = 0.2
_MAX_DETAILS = 512  # characters; clients drop a status whose metadata exceeds 8 KiB


def grpc_server(service: TextService, keys: ApiKeys) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[_KeyCheck(keys)] if keys.required else [],
        # With SO_REUSEPORT, a second server on the same port would silently take half the calls.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)],
    )
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    reflection.enable_server_reflection([_INFERENCE, _HEALTH, reflection.SERVICE_NAME], server)
    return server


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if not handler_call_details.method.startswith(f"/{_HEALTH}/"):
            try:
                self._keys.check(dict(handler_call_details.invocation_metadata).get("authorization"))
            except UnauthenticatedError as error:
                return grpc.stream_stream_rpc_method_handler(partial(_turn_away, str(error)))
        return await continuation(handler_call_details)


async def _turn_away(reason: str, requests: Any, rpc: ServicerContext) -> None:
    _count("unknown", grpc.StatusCode.UNAUTHENTICATED)
    await rpc.abort(grpc.StatusCode.UNAUTHENTICATED, reason)


def _count(method: str, status: grpc.StatusCode) -> None:
    RESPONSES.labels("grpc", method, status.name).inc()


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: TextService) -> None:
        self._service = service
        self._names = TokenNames(service.tokenizer)

    async def Generate(self, request: pb.GenerateRequest, rpc: ServicerContext) -> None:
        context = RequestContext(dict(rpc.invocation_metadata() or ()))
        context.size = request.ByteSize()
        await rpc.send_initial_metadata([(REQUEST_ID, context.request_id)])
        status = None
        try:
            async with self._service.traffic.admit(context):
                await self._generate(request, rpc, context)
            status = grpc.StatusCode.OK
        except _ClientLeftError:
            pass
        except Exception as error:
            failure = explain(error, context.request_id)
            status = failure.grpc_status
            trailers = (("retry-after", RETRY_AFTER_SECONDS),) if failure.is_temporary else ()
            await rpc.abort(status, failure.message[:_MAX_DETAILS], trailers)
        finally:
            _count("Generate", status or _why_it_left(rpc))

    async def GetCluster(self, request: pb.GetClusterRequest, rpc: ServicerContext) -> pb.GetClusterResponse:
        service = self._service
        trouble = service.trouble()
        _count("GetCluster", grpc.StatusCode.OK)
        return pb.GetClusterResponse(
            workers=[pb.Worker(**asdict(worker)) for worker in service.backend.workers()],
            decisions=[pb.Served(**asdict(served)) for served in service.backend.decisions()],
            model=service.model_name,
            ready=trouble is None,
            trouble=trouble,
        )

    async def _generate(self, request: pb.GenerateRequest, rpc: ServicerContext, context: RequestContext) -> None:
        reply = await read_request(request, self._service, context)
        unfinished = len(reply.choices)
        async with aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                if delta.echo:
                    response = await off_loop_if_large(partial(write_delta, delta, self._names), delta.logprob_count())
                else:
                    response = write_delta(delta, self._names)
                unfinished -= delta.finish_reason is not None
                if not unfinished:
                    context.answered()
                    response.usage.CopyFrom(pb.Usage(**asdict(reply.usage())))
                    response.baton.CopyFrom(pb.Served(**asdict(reply.served)))
                try:
                    await rpc.write(response)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    raise _ClientLeftError from None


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
