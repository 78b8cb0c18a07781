"""The HTTP routes."""

import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode
from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder

from baton.errors import RequestError
from baton.router.api import request_ids
from baton.router.api.failures import RETRY_AFTER_SECONDS, Failure, TooLargeError, explain
from baton.router.api.fields import Fields
from baton.router.api.json_input import read_object
from baton.router.api.limits import MAX_BODY_BYTES
from baton.router.api.openai_shapes import ChatShape, CompletionShape, Json, Shape, error_body
from baton.router.api.service import TextService, prepare

T = TypeVar("T")

_request_id: ContextVar[str] = ContextVar("request_id")
_encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def http_application(service: TextService) -> web.Application:
    routes = _Routes(service)
    application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_answer_errors])
    application.add_routes(
        [
            web.post("/v1/completions", routes.completions),
            web.post("/v1/chat/completions", routes.chat_completions),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/v1/cluster", routes.cluster),
            web.post("/tokenize", routes.tokenize),
            web.post("/detokenize", routes.detokenize),
            web.get("/health", routes.health),
            web.get("/ready", routes.ready),
            web.get("/metrics", routes.metrics),
        ]
    )
    return application


class _Routes:
    def __init__(self, service: TextService) -> None:
        self._service = service
        self._started = int(time.time())

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await _generate(request, await _read(request, partial(CompletionShape, service=self._service)))

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await _generate(request, await _read(request, partial(ChatShape, service=self._service)))

    async def tokenize(self, request: web.Request) -> web.Response:
        return _json(await _read(request, self._service.tokenize))

    async def detokenize(self, request: web.Request) -> web.Response:
        return _json(await _read(request, self._service.detokenize))

    async def models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._service.check_model(request.match_info["name"])
        return _json(self._model_card())

    async def cluster(self, request: web.Request) -> web.Response:
        return _json({"workers": self._service.backend.workers()})

    async def health(self, request: web.Request) -> web.Response:
        return _json({"status": "alive"})

    async def ready(self, request: web.Request) -> web.Response:
        self._service.backend.limits()
        return _json({"status": "ready"})

    async def metrics(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(REGISTRY), headers={"Content-Type": content_type})

    def _model_card(self) -> Json:
        service = self._service
        card = {"id": service.model_name, "object": "model", "created": self._started, "owned_by": "baton"}
        return card | {"max_model_len": service.backend.limits().max_length if service.is_ready() else None}


async def _read(request: web.Request, interpret: Callable[[Fields], T]) -> T:
    too_large = TooLargeError("body", f"is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("body", "is cut short, or is not encoded as its headers say") from None
    return await prepare(lambda: interpret(Fields(read_object(body))), len(body))


async def _generate(request: web.Request, shape: Shape) -> web.StreamResponse:
    if not shape.stream:
        return _json(shape.whole(await shape.reply.whole()))
    response = web.StreamResponse(headers={**_STREAM_HEADERS, request_ids.HEADER: _request_id.get()})
    with suppress(_ClientLeftError):
        try:
            async with aclosing(shape.reply.deltas()) as deltas:
                async for delta in deltas:
                    await _send(request, response, b"".join(map(_event, shape.chunks(delta))))
        except _ClientLeftError:
            raise
        except Exception as error:
            if not response.prepared:  # a refusal can still have its own status
                raise
            await _send(request, response, _event(error_body(explain(error, _request_id.get()))))
        else:
            await _send(request, response, b"data: [DONE]\n\n")
    return response


class _ClientLeftError(Exception):
    """Distinct from a connection error inside the backend, which the client must hear of."""


async def _send(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    try:
        if not response.prepared:
            await response.prepare(request)
        await response.write(data)
    except ConnectionError:
        raise _ClientLeftError from None


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=_encode(body), status=status, content_type="application/json")


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    _request_id.set(request_ids.request_id(request.headers.get(request_ids.HEADER)))
    try:
        response = await handler(request)
    except web.HTTPException as error:  # no such route or method
        message = f"{request.method} {request.rel_url.raw_path}: {error.reason}"
        failure = Failure(error.status, StatusCode.UNIMPLEMENTED, "invalid_request_error", message=message)
        response = _json(error_body(failure), error.status)
        if "Allow" in error.headers:
            response.headers["Allow"] = error.headers["Allow"]
    except Exception as error:
        failure = explain(error, _request_id.get())
        response = _json(error_body(failure), failure.http_status)
        if failure.is_temporary:
            response.headers["Retry-After"] = RETRY_AFTER_SECONDS
    if not response.prepared:
        response.headers[request_ids.HEADER] = _request_id.get()
    return response
