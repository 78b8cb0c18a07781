"""The process's file descriptors, including the sockets that gRPC and ZMQ accept in threads of their own."""

import resource
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from baton.router.api.limits import MAX_OPEN_FILES


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, MAX_OPEN_FILES), hard))


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def open_among(descriptors: range) -> set[int]:
    """Asks poll, because listing /proc/self/fd needs a free descriptor."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, 0)
    return set(descriptors) - {descriptor for descriptor, events in poller.poll(0) if events & select.POLLNVAL}


class LibrarySocket(NamedTuple):
    """A TCP connection whose descriptor belongs to a library."""

    descriptor: int
    local_port: int
    peer_port: int

    @classmethod
    def at(cls, descriptor: int) -> "LibrarySocket | None":
        with suppress(OSError), _borrowed(descriptor) as connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                return cls(descriptor, connection.getsockname()[1], connection.getpeername()[1])
        return None

    def close(self) -> None:
        """Shut the connection down. The library then sees its end, and closes the descriptor."""
        if self.at(self.descriptor) == self:  # the library may have closed the descriptor and reused its number
            with suppress(OSError), _borrowed(self.descriptor) as connection:
                connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()
