"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from grpc import StatusCode
from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder

from baton.errors import UnavailableError
from baton.router.api import access_log, limits
from baton.router.api.access import ApiKeys
from baton.router.api.admin_routes import ADMIN_ROUTES, admin_routes
from baton.router.api.anthropic import errors as anthropic_errors
from baton.router.api.anthropic.messages import Messages, count_tokens
from baton.router.api.connections import Connections
from baton.router.api.endpoint import Endpoint, Json, encode, respond
from baton.router.api.event_stream import ClientLeftError
from baton.router.api.failures import RETRY_AFTER_SECONDS, Failure, explain
from baton.router.api.fields import Fields
from baton.router.api.http_body import receive_body
from baton.router.api.json_input import read_object
from baton.router.api.openai import errors as openai_errors
from baton.router.api.openai.completions import ChatCompletions, Completions
from baton.router.api.openai.responses import Responses
from baton.router.api.service import TextService
from baton.router.api.tokenizing import detokenize, tokenize
from baton.router.api.traffic import REQUEST_ID, RequestContext, Traffic

_context: ContextVar[RequestContext] = ContextVar("context")
_CONNECTIONS = web.AppKey("connections", Connections)
_TRAFFIC = web.AppKey("traffic", Traffic)
_OPEN_ROUTES = ("/health", "/ready")
_CLIENT_LEFT = 499  # as nginx counts it
_MESSAGES = "/v1/messages"


def http_application(service: TextService, keys: ApiKeys, connections: Connections) -> web.Application:
    routes = _Routes(service)
    application = web.Application(middlewares=[_middleware(keys, connections)])
    application[_CONNECTIONS], application[_TRAFFIC] = connections, service.traffic
    application.add_routes(
        [
            web.post("/v1/completions", partial(routes.generate, Completions)),
            web.post("/v1/chat/completions", partial(routes.generate, ChatCompletions)),
            web.post("/v1/responses", partial(routes.generate, Responses)),
            web.post(_MESSAGES, partial(routes.generate, Messages)),
            web.post(f"{_MESSAGES}/count_tokens", partial(routes.convert, count_tokens)),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.get("/v1/cluster", routes.cluster),
            web.post("/tokenize", partial(routes.convert, tokenize)),
            web.post("/detokenize", partial(routes.convert, detokenize)),
            web.get("/health", routes.health),
            web.get("/ready", routes.ready),
            web.get("/metrics", routes.metrics),
            *admin_routes(service.backend, routes.read),
        ]
    )
    return application


class _Routes:
    def __init__(self, service: TextService) -> None:
        self._service = service
        self._started = int(time.time())

    async def generate(self, endpoint_type: type[Endpoint], request: web.Request) -> web.StreamResponse:
        context = _context.get()
        return await respond(endpoint_type(self._service, context), request, partial(_read, request, context))

    async def convert(
        self, convert: Callable[[Fields, TextService, RequestContext], Awaitable[Json]], request: web.Request
    ) -> web.Response:
        context = _context.get()
        async with self._service.traffic.admit(context):
            return _json(await convert(await _read(request, context), self._service, context))

    async def read(self, request: web.Request) -> Fields:
        context = _context.get()
        async with self._service.traffic.admit(context):
            return await _read(request, context)

    async def models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, request: web.Request) -> web.Response:
        self._service.check_model(request.match_info["name"])
        return _json(self._model_card())

    async def cluster(self, request: web.Request) -> web.Response:
        backend = self._service.backend
        return _json({"workers": backend.workers(), "decisions": backend.decisions(), "planner": backend.planning()})

    async def health(self, request: web.Request) -> web.Response:
        return _json({"status": "alive"})

    async def ready(self, request: web.Request) -> web.Response:
        if trouble := self._service.trouble():
            raise UnavailableError(trouble)
        return _json({"status": "ready"})

    async def metrics(self, request: web.Request) -> web.Response:
        expose, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=expose(REGISTRY), headers={"Content-Type": content_type})

    def _model_card(self) -> Json:
        service = self._service
        card: Json = {"id": service.model_name, "object": "model", "created": self._started, "owned_by": "baton"}
        try:
            return card | {"max_model_len": service.backend.limits().max_length}
        except UnavailableError:
            return card | {"max_model_len": None}


async def _read(request: web.Request, context: RequestContext) -> Fields:
    assert request.transport is not None  # the handler is cancelled when the connection is lost
    connections, traffic = request.app[_CONNECTIONS], request.app[_TRAFFIC]
    connection = connections.find(request.transport)

    def on_progress(size: int) -> None:
        connection.wait_for_client(limits.KEEP_ALIVE_SECONDS)
        traffic.count_body(context, size, is_whole=False)

    body = await receive_body(request, on_progress)
    traffic.count_body(context, len(body), is_whole=True)
    connections.begin_reply(connection)
    return await context.work(lambda: Fields(read_object(body)))


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(body), status=status, content_type="application/json")


def _middleware(keys: ApiKeys, connections: Connections) -> Middleware:
    """Gives each request an id, checks its key, turns its errors into responses and records its outcome."""

    @web.middleware
    async def handle(request: web.Request, handler: Handler) -> web.StreamResponse:
        context = RequestContext(request.headers)
        _context.set(context)
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        if request.transport is None or request.transport.is_closing():  # it was sent ahead, by a client that has left
            return web.Response(status=_CLIENT_LEFT)
        connection, status = connections.find(request.transport), _CLIENT_LEFT
        connection.wait_for_client(limits.KEEP_ALIVE_SECONDS)  # the body has a time limit of its own
        try:
            response = await _respond(request, handler, route, keys)
            status = context.late_status or response.status
            return response
        finally:
            connections.end_request(connection)
            target = f"{request.method} {request.rel_url.raw_path}"
            access_log.record(context, "http", route, status, connection.peer, target)

    return handle


async def _respond(request: web.Request, handler: Handler, route: str, keys: ApiKeys) -> web.StreamResponse:
    context = _context.get()
    try:
        offered = request.headers.get("Authorization"), request.headers.get("x-api-key")
        if route in ADMIN_ROUTES:
            keys.check_admin(*offered, request.headers.get("Origin"))
        elif route not in _OPEN_ROUTES:
            keys.check(*offered)
        response = await handler(request)
    except ClientLeftError:
        response = web.Response(status=_CLIENT_LEFT)
    except Exception as error:
        response = _refusal(request, error, context)
    if not response.prepared:
        response.headers[REQUEST_ID] = context.request_id
    return response


def _refusal(request: web.Request, error: Exception, context: RequestContext) -> web.Response:
    headers = {}
    if isinstance(error, web.HTTPException):  # no such route or method
        message = f"{request.method} {request.rel_url.raw_path}: {error.reason}"
        failure = Failure(error.status, StatusCode.UNIMPLEMENTED, "invalid_request_error", message=message)
        if "Allow" in error.headers:
            headers["Allow"] = error.headers["Allow"]
    else:
        failure = explain(error, context.request_id)
    if failure.is_temporary:
        headers["Retry-After"] = RETRY_AFTER_SECONDS
    if failure.http_status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if request.path.startswith(_MESSAGES):
        body = anthropic_errors.error_body(failure, context.request_id)
    else:
        body = openai_errors.error_body(failure)
    response = _json(body, failure.http_status)
    response.headers.update(headers)
    if failure.http_status == 408:
        response.force_close()
    return response
