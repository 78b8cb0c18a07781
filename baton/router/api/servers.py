"""Opens and closes the HTTP and gRPC servers."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton.chat.grammar_check import GrammarChecker
from baton.chat.loading import load_model_text
from baton.config.schema import Config
from baton.errors import ConfigError
from baton.router.api.access import ApiKeys, Tls, check_exposure, load_tls
from baton.router.api.connections import Connections
from baton.router.api.failures import without_message
from baton.router.api.grpc.server import grpc_server
from baton.router.api.http_listener import HttpListener
from baton.router.api.http_server import http_application
from baton.router.api.limits import KEEP_ALIVE_SECONDS
from baton.router.api.service import TextService
from baton.router.api.traffic import Traffic
from baton.router.generation import Backend

_GRACE_SECONDS = 0.5  # for requests in flight when the servers close
_BACKLOG = 2048  # benchmarks open all their connections at once


@dataclass(frozen=True)
class Servers:
    port: int
    grpc_port: int
    _traffic: Traffic

    async def drain(self, timeout_s: float) -> None:
        """From now on fail /ready and refuse new requests. Returns when none is running, or the time is up."""
        await self._traffic.drain(timeout_s)


@asynccontextmanager
async def open_servers(
    config: Config, folder: Path, backend: Backend, worker_descriptors: Callable[[], Collection[int]] = tuple
) -> AsyncIterator[Servers]:
    """Serve `backend` with the tokenizer and chat format in `folder`. Raises ConfigError or CheckpointError.

    `worker_descriptors` gives the connections to `router.worker_port` that are workers, and so must never be shed.
    """
    keys, tls = ApiKeys(), load_tls(config.security)
    family, address = _resolve(config.router.host)
    check_exposure(address, config.security, keys)
    service = TextService(config, await asyncio.to_thread(load_model_text, folder), GrammarChecker(folder), backend)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, service.close)
        listener = stack.enter_context(_listen(family, address, config.router.port, "router.port"))
        # gRPC's own error does not say why binding failed.
        _listen(family, address, config.router.grpc_port, "router.grpc_port").close()
        connections = Connections(worker_descriptors)
        grpc_port = await _open_grpc(
            stack, grpc_server(service, keys, connections), address, config.router.grpc_port, tls
        )
        connections.library_ports = {grpc_port, config.router.worker_port}
        await _open_http(stack, http_application(service, keys, connections), listener, connections, tls)
        _keep_running(stack, connections.shed_idle())
        _keep_running(stack, connections.close_expired())
        yield Servers(listener.getsockname()[1], grpc_port, service.traffic)


def _keep_running(stack: AsyncExitStack, work: Coroutine[Any, Any, Any]) -> None:
    task = asyncio.create_task(work)

    async def stop() -> None:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    stack.push_async_callback(stop)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        # IPv4 first, so that "localhost" is 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"router.host: cannot resolve {host!r}: {error}") from error
    return family, str(address[0])


def _listen(family: socket.AddressFamily, address: str, port: int, key: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        at_fault = key if error.errno in (errno.EADDRINUSE, errno.EACCES) else "router.host"
        raise ConfigError(f"{at_fault}: cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}") from error


class _RedactingLog(logging.LoggerAdapter):
    """aiohttp's errors quote the bytes that it could not parse, which may be a prompt or a key."""

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        error = kwargs.pop("exc_info", None)
        if isinstance(error, HttpProcessingError):  # the client's fault, so a traceback would tell nothing
            msg = f"{msg}: {type(error).__name__}"
        elif isinstance(error, BaseException):
            msg = f"{msg}: {without_message(error).replace('%', '%%')}"
        return msg, kwargs


async def _open_http(
    stack: AsyncExitStack,
    application: web.Application,
    listener: socket.socket,
    connections: Connections,
    tls: Tls | None,
) -> None:
    # Handler cancellation is what ends generation when a client leaves while nothing is being written.
    runner = web.AppRunner(
        application,
        handler_cancellation=True,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEP_ALIVE_SECONDS,
        logger=_RedactingLog(logging.getLogger(__name__)),
        shutdown_timeout=_GRACE_SECONDS,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    stack.callback(connections.close_unused)
    stack.callback(listener.close)
    assert runner.server is not None
    _keep_running(stack, HttpListener(listener, connections, runner.server, tls.http if tls else None).run())


async def _open_grpc(stack: AsyncExitStack, server: grpc.aio.Server, address: str, port: int, tls: Tls | None) -> int:
    target = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    try:
        bound = server.add_secure_port(target, tls.grpc) if tls else server.add_insecure_port(target)
    except RuntimeError as error:
        raise ConfigError(f"router.grpc_port: cannot listen on {address}:{port}") from error
    await server.start()
    stack.push_async_callback(server.stop, _GRACE_SECONDS)
    return bound
