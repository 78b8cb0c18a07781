"""Opens and closes the HTTP and gRPC servers."""

import asyncio
import errno
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from baton.chat.loading import load_model_text
from baton.config.schema import Config
from baton.errors import ConfigError
from baton.router.api.grpc_door import grpc_server
from baton.router.api.http_door import http_application
from baton.router.api.service import TextService
from baton.router.generation import Backend

_GRACE_SECONDS = 0.5  # for requests in flight when the doors close
_BACKLOG = 2048  # benchmarks open all their connections at once


@dataclass(frozen=True)
class Doors:
    port: int
    grpc_port: int


@asynccontextmanager
async def open_doors(config: Config, folder: Path, backend: Backend) -> AsyncIterator[Doors]:
    """Serve `backend` with the tokenizer and chat format in `folder`. Raises ConfigError or CheckpointError."""
    service = TextService(config, await asyncio.to_thread(load_model_text, folder), backend)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(config.router.host, config.router.port, "router.port"))
        address, port = listener.getsockname()[:2]
        grpc_port = await _open_grpc(stack, service, address, config.router.grpc_port)
        await _open_http(stack, service, listener)
        yield Doors(port, grpc_port)


def _listen(host: str, port: int, key: str) -> socket.socket:
    try:
        # IPv4 first, so that "localhost" is 127.0.0.1.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"router.host: cannot resolve {host!r}: {error}") from error
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        at_fault = key if error.errno in (errno.EADDRINUSE, errno.EACCES) else "router.host"
        raise ConfigError(f"{at_fault}: cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from error


async def _open_http(stack: AsyncExitStack, service: TextService, listener: socket.socket) -> None:
    # Handler cancellation is what ends generation when a client leaves while nothing is being written.
    runner = web.AppRunner(
        http_application(service), handler_cancellation=True, access_log=None, shutdown_timeout=_GRACE_SECONDS
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()


async def _open_grpc(stack: AsyncExitStack, service: TextService, address: str, port: int) -> int:
    _listen(address, port, "router.grpc_port").close()  # gRPC's own error does not say why binding failed
    server = grpc_server(service)
    try:
        bound = server.add_insecure_port(f"[{address}]:{port}" if ":" in address else f"{address}:{port}")
    except RuntimeError as error:
        raise ConfigError(f"router.grpc_port: cannot listen on {address}:{port}") from error
    await server.start()
    stack.push_async_callback(server.stop, _GRACE_SECONDS)
    return bound
