"""The router's end of its connections to workers."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import count
from typing import NoReturn, cast

import msgspec
import zmq

from baton import messages, wire
from baton.config.schema import Config
from baton.errors import ConfigError
from baton.job_repeats import JobRepeats

logger = logging.getLogger(__name__)
_PING_INTERVAL_S = 0.2
_FRAMES_AT_ONCE = 64
_WARNING_INTERVAL_S = 10.0
_READABLE = int(zmq.POLLIN)  # an enum's operators are slow


class WorkerLinks:
    """A link is one connection. A worker that reconnects has a new one, and registers again."""

    def __init__(self, config: Config) -> None:
        host, port = config.router.worker_host, config.router.worker_port
        # Without limits on its queues a send never blocks, and pyzmq's own futures cost more than a frame's work.
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        wire.configure(self._socket, config, host)
        self._socket.set(zmq.ROUTER_MANDATORY, 1)
        try:
            self._socket.bind(wire.address(host, port))
        except zmq.ZMQError as error:
            self._socket.close()
            raise ConfigError(f"router.worker_port: cannot listen on {host}:{port}: {error.strerror}") from error
        self._live: dict[bytes, int] = {}  # each link's file descriptor
        self._outgoing: defaultdict[bytes, list[msgspec.Raw]] = defaultdict(list)
        self._repeats: dict[bytes, JobRepeats] = {}
        self._next_warning = 0.0
        self._has_outgoing = asyncio.Event()
        self._may_have_incoming = asyncio.Event()

    def send(self, link: bytes, message: messages.ToWorker) -> None:
        """It is encoded at once, so that a message which cannot be fails its own request."""
        repeats = self._repeats.pop(link, None) or JobRepeats()  # after an error it would remember what was not sent
        encoded = msgspec.Raw(messages.encode(repeats.omit(message)))
        self._repeats[link] = repeats
        self._outgoing[link].append(encoded)
        self._has_outgoing.set()

    def descriptors(self) -> Collection[int]:
        return self._live.values()

    async def run(
        self,
        on_message: Callable[[bytes, messages.ToRouter], None],
        on_lost: Callable[[bytes], None],
        on_tick: Callable[[], None],
    ) -> None:
        loop, changes = asyncio.get_running_loop(), self._socket.fileno()
        loop.add_reader(changes, self._may_have_incoming.set)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._receive(on_message, on_lost))
                tasks.create_task(self._transmit(on_lost))
                tasks.create_task(self._ping(on_tick))
        finally:
            loop.remove_reader(changes)
            self._socket.close()

    async def _receive(
        self, on_message: Callable[[bytes, messages.ToRouter], None], on_lost: Callable[[bytes], None]
    ) -> None:
        for received in count(1):
            while not cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
                self._may_have_incoming.clear()
                await self._may_have_incoming.wait()
            link, batch = self._read_frame(on_lost)
            for message in batch:
                on_message(link, message)
            if self._outgoing:  # or an offer would wait behind other workers' tokens
                self._flush(on_lost)
            # A receive that finds a frame waiting does not yield. So a router that has fallen behind catches up,
            # because each stream then gets several steps' tokens in one event.
            if received % _FRAMES_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _read_frame(self, on_lost: Callable[[bytes], None]) -> tuple[bytes, list[messages.ToRouter]]:
        link, frame = self._socket.recv(), self._socket.recv_multipart(copy=False)[0]
        try:
            batch = messages.decode_to_router(frame.buffer)
        except (msgspec.DecodeError, RecursionError) as error:
            if link in self._live:  # the frame's tokens are lost, so its requests must move
                self.send(link, messages.Refuse(f"the router could not decode a frame: {error}"))
                on_lost(link)
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_INTERVAL_S
                logger.warning("ignoring frames that are not from a worker of this version: %.200r", str(error))
            return link, []
        if link not in self._live:
            self._live[link] = frame.get(zmq.SRCFD)
        return link, batch

    async def _transmit(self, on_lost: Callable[[bytes], None]) -> NoReturn:
        while True:
            await self._has_outgoing.wait()
            self._flush(on_lost)
            self._may_have_incoming.set()  # ZMQ signals a change once, and a send may have consumed that

    def _flush(self, on_lost: Callable[[bytes], None]) -> None:
        self._has_outgoing.clear()
        outgoing, self._outgoing = self._outgoing, defaultdict(list)
        for link, batch in outgoing.items():
            try:
                self._socket.send_multipart([link, messages.encode(batch)], copy=False)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._live.pop(link, None)
                self._repeats.pop(link, None)
                on_lost(link)

    async def _ping(self, on_tick: Callable[[], None]) -> NoReturn:
        """ZMQ reveals a closed connection only to a send."""
        while True:
            await asyncio.sleep(_PING_INTERVAL_S)
            on_tick()
            for link in self._live:
                self.send(link, messages.Ping())
