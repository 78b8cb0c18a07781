"""Carries each rank's messages to all the others, through rank 0.

A rank that loses its link to another exits at once.
"""

import errno
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any, Generic, NoReturn, TypeVar

import zmq
from msgspec import DecodeError, Struct, msgpack
from zmq.utils.monitor import recv_monitor_message

from baton import wire
from baton.config.schema import Config
from baton.errors import ConfigError

logger = logging.getLogger(__name__)
_OWN_NAME_WAIT_S = 60  # a new pod's name resolves late, or at first to its predecessor
_PARTING_S = 5


class _Message(Struct, tag=True, array_like=True):
    pass


class Hello(_Message):
    rank: int
    settings: dict[str, Any]


class Welcome(_Message):
    worker: str
    store_port: int


class Full(_Message):
    """Refuses a rank that connects after all of the worker's ranks have joined."""


class Drain(_Message):
    pass


class Finished(_Message):
    """This rank has drained."""

    rank: int


class Stop(_Message):
    pass


Control = Hello | Welcome | Full | Drain | Finished | Stop
Payload = TypeVar("Payload")
_encode = msgpack.Encoder().encode


class RankChannel(Generic[Payload]):
    def __init__(self, config: Config, rank: int, host: str, port: int, payload_type: Any) -> None:
        """`payload_type` is the union of the tagged, array-like structs that travel beside the control messages."""
        self._decode = msgpack.Decoder(Control | payload_type).decode
        self.rank, self.host, self.port = rank, host, port
        self.address = ""  # this rank's own, as the others reach it; known once a message has come
        self._links: list[bytes] = []  # on rank 0, the ZMQ identities of the other ranks
        self._ranks: dict[int, int] = {}  # socket descriptor -> rank, for the ranks that are still connected
        self._is_full = self._is_parting = False
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER if rank else zmq.ROUTER)
        wire.configure(self.socket, config, host)
        monitor: zmq.Socket[bytes]
        monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{uuid.uuid4()}")
        threading.Thread(target=self._watch, args=(monitor,), name="rank-watcher", daemon=True).start()
        if rank:
            self.socket.connect(wire.address(host, port))
        else:
            self._listen(host)

    def send(self, message: Control | Payload) -> None:
        if self.rank:
            self.socket.send(_encode(message))
        else:
            self._is_full |= isinstance(message, Welcome)
            self._relay(_encode(message))

    def receive(self, timeout_s: float = 0) -> list[Control | Payload]:
        received: list[Control | Payload] = []
        while self.socket.poll(0 if received else int(timeout_s * 1000)):
            *sender, frame = self.socket.recv_multipart(copy=False)
            try:
                message = self._decode(frame.buffer)
            except DecodeError as error:
                logger.warning("ignored a frame that is not from a rank of this version: %s", error)
                continue
            if isinstance(message, Hello) and self._is_full:
                self.socket.send_multipart([sender[0], _encode(Full())])
                continue
            if isinstance(message, Hello | Welcome):
                self._note_connection(message, sender, int(frame.get(zmq.SRCFD)))
            elif sender and sender[0].bytes not in self._links:
                continue
            elif sender:
                self._relay(frame.bytes, sender[0].bytes)
            received.append(message)
        return received

    def stop_the_others(self) -> None:
        self._is_parting = True
        self.send(Stop())
        deadline = time.monotonic() + _PARTING_S
        while self._ranks and time.monotonic() < deadline:
            time.sleep(0.01)

    def _listen(self, host: str) -> None:
        deadline = time.monotonic() + _OWN_NAME_WAIT_S
        while True:
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                self.host = str(socket.getaddrinfo(host, None, family)[0][4][0])
                self.socket.bind(wire.address(self.host, self.port))
                self.port = int(self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                return
            except (OSError, UnicodeError, zmq.ZMQError) as error:
                if getattr(error, "errno", None) == errno.EADDRINUSE or time.monotonic() > deadline:
                    raise ConfigError(f"first_node, rank_port: cannot listen on {host}:{self.port}: {error}") from error
            time.sleep(1)

    def _note_connection(self, message: Hello | Welcome, sender: list[zmq.Frame], descriptor: int) -> None:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            self.address = connection.getsockname()[0]
        if isinstance(message, Hello):
            self._links.append(sender[0].bytes)
            self._ranks[descriptor] = message.rank

    def _relay(self, frame: bytes, sender: bytes = b"") -> None:
        for link in self._links:
            if link != sender:
                self.socket.send_multipart([link, frame])

    def _watch(self, monitor: zmq.Socket[bytes]) -> NoReturn:
        """Watches for lost ranks on its own thread, because the main thread may be blocked in a collective.

        ZMQ's heartbeats also detect a silent rank.
        """
        while True:
            descriptor = recv_monitor_message(monitor)["value"]
            lost = 0 if self.rank else self._ranks.pop(descriptor, None)
            if lost is not None and not self._is_parting:
                hint = "" if self.address else f", or has another {wire.SECRET_VARIABLE}"
                logger.error("rank %d is ending, because rank %d has gone%s", self.rank, lost, hint)
                os._exit(1)
