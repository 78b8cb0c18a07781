"""Chooses ports for processes that have yet to start, and keeps others from being given them meanwhile."""

import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from baton.config.schema import Config, RouterConfig
from baton.errors import ConfigError

logger = logging.getLogger(__name__)


def reserve_port(host: str) -> socket.socket:
    """A socket that is bound but not listening stops the kernel giving the port away, and lets a child bind it."""
    reservation = socket.socket(_family(host))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation


@contextmanager
def router_ports(config: Config) -> Iterator[Config]:
    """Checks that the router's ports are free. Those given as 0 are chosen, and stay reserved inside the block."""
    router = config.router
    with ExitStack() as reserved, ExitStack() as checked:  # a given port is held until all are, so that they differ

        def claim(key: str, host: str, port: int) -> int:
            try:
                if not port:
                    return int(reserved.enter_context(reserve_port(host)).getsockname()[1])
                checked.enter_context(socket.create_server((host, port), family=_family(host)))
            except OSError as error:
                raise ConfigError(f"router.{key}: cannot listen on {host}:{port}: {error.strerror}") from error
            return port

        port, grpc_port = claim("port", router.host, router.port), claim("grpc_port", router.host, router.grpc_port)
        try:
            worker_port = claim("worker_port", router.worker_host, router.worker_port)
        except ConfigError:
            if router.worker_port != RouterConfig().worker_port:
                raise
            # The default port is taken, as by another cluster on this machine.
            worker_port = claim("worker_port", router.worker_host, 0)
            logger.warning("router.worker_port %d is taken, so workers join on %d", router.worker_port, worker_port)
        checked.close()
        yield replace(config, router=replace(router, port=port, grpc_port=grpc_port, worker_port=worker_port))


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
