"""The gRPC services: inference, health and reflection."""

import asyncio
from contextlib import aclosing
from typing import Any

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from msgspec.structs import asdict

from baton.proto import inference_pb2 as pb
from baton.proto import inference_pb2_grpc
from baton.router.api import request_ids
from baton.router.api.failures import RETRY_AFTER_SECONDS, explain
from baton.router.api.grpc_messages import read_request, write_delta
from baton.router.api.limits import MAX_BODY_BYTES
from baton.router.api.service import TextService, prepare
from baton.router.api.token_names import TokenNames

_INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_HEALTH_POLL_SECONDS = 0.2
_MAX_DETAILS = 512  # characters; clients drop a status whose metadata exceeds 8 KiB


def grpc_server(service: TextService) -> grpc.aio.Server:
    # With SO_REUSEPORT, a second server on the same port would silently take half the calls.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)])
    inference_pb2_grpc.add_InferenceServicer_to_server(_Inference(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    reflection.enable_server_reflection([_INFERENCE, _HEALTH, reflection.SERVICE_NAME], server)
    return server


class _Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, service: TextService) -> None:
        self._service = service
        self._names = TokenNames(service.tokenizer)

    async def Generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        offered = next((value for key, value in context.invocation_metadata() or () if key == request_ids.HEADER), None)
        request_id = request_ids.request_id(offered)
        await context.send_initial_metadata([(request_ids.HEADER, request_id)])
        try:
            await self._generate(request, context)
        except Exception as error:
            failure = explain(error, request_id)
            trailers = (("retry-after", RETRY_AFTER_SECONDS),) if failure.is_temporary else ()
            await context.abort(failure.grpc_status, failure.message[:_MAX_DETAILS], trailers)

    async def GetCluster(self, request: pb.GetClusterRequest, context: ServicerContext) -> pb.GetClusterResponse:
        service = self._service
        workers = [pb.Worker(**asdict(worker)) for worker in service.backend.workers()]
        return pb.GetClusterResponse(workers=workers, model=service.model_name, ready=service.is_ready())

    async def _generate(self, request: pb.GenerateRequest, context: ServicerContext) -> None:
        reply = await prepare(lambda: read_request(request, self._service), request.ByteSize())
        unfinished = len(reply.choices)
        async with aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                response = write_delta(delta, self._names)
                unfinished -= delta.finish_reason is not None
                if not unfinished:
                    response.usage.CopyFrom(pb.Usage(**asdict(reply.usage())))
                    response.baton.CopyFrom(pb.Served(**asdict(reply.served)))
                try:
                    await context.write(response)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    return  # the client has left


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, service: TextService) -> None:
        self._service = service

    async def Check(self, request: Any, context: ServicerContext) -> Any:
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(self, request: Any, context: ServicerContext) -> None:
        reported = None
        while True:
            if (status := self._status(request.service)) != reported:
                await context.write(health_pb2.HealthCheckResponse(status=status))
                reported = status
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _status(self, name: str) -> str:
        if name not in ("", _INFERENCE):
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._service.is_ready() else "NOT_SERVING"
