"""Presents any number of routers to a worker as one."""

import logging
import time
from collections.abc import Callable

import zmq

from baton import messages as m
from baton import wire
from baton.config.schema import Config
from baton.worker.discovery import Address, RouterFinder
from baton.worker.link import RouterLink

logger = logging.getLogger(__name__)
_RETRY_S = 2


class RouterConnections:
    """News of a request goes to the router that sent it, and all other news to every router."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._finder = RouterFinder(config.router)
        self._links: dict[Address, RouterLink] = {}
        self._retry_at: dict[Address, float] = {}
        self._poller = zmq.Poller()
        self._greeting: Callable[[], list[m.ToRouter]] = list

    @property
    def has_drained(self) -> bool:
        """Whether no router has a request here, or will send one."""
        return all(link.has_drained for link in self._links.values() if link.is_up)

    def wake_for(self, socket: zmq.Socket[bytes]) -> None:
        """Make `receive` return when this socket has a message."""
        self._poller.register(socket, zmq.POLLIN)

    def wait_for_a_router(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not any(link.is_up for link in self._links.values()):
            self.receive(0.01)

    def greet(self, greeting: Callable[[], list[m.ToRouter]]) -> None:
        """Tell this to the routers that are there, and to each that connects from now on."""
        self._greeting = greeting
        self.send(greeting())

    def send(self, batch: list[m.ToRouter]) -> None:
        tags = [m.router_tag(message) for message in batch]
        for link in self._links.values():
            link.send([message for message, tag in zip(batch, tags, strict=True) if tag in (None, link.tag)])

    def receive(self, timeout_s: float) -> list[m.ToWorker]:
        self._follow_finder()
        if timeout_s < 1e-3 or not self._poller.sockets:  # finer than ZMQ can wait
            if timeout_s:
                time.sleep(timeout_s)
            timeout_s = 0
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        received: list[m.ToWorker] = []
        for address, link in list(self._links.items()) if ready else ():
            if link.monitor in ready:
                link.read_event()
                if link.is_lost:
                    received += self._on_lost(address, link)
                    continue
                link.send(self._greeting())
            if link.socket in ready:
                received += [message for message in link.receive() if self._is_news(link, message)]
        return received

    def close(self) -> None:
        for address in list(self._links):
            self._drop(address)

    def _follow_finder(self) -> None:
        """A router that has left the list may still be draining, so its link stays while it is up."""
        addresses = self._finder.addresses
        if addresses == self._links.keys():
            return
        for address in [each for each, link in self._links.items() if each not in addresses and not link.is_up]:
            self._drop(address)
        for address in addresses - self._links.keys():
            if time.monotonic() >= self._retry_at.get(address, 0):
                link = self._links[address] = RouterLink(self._config, *address)
                self._poller.register(link.socket, zmq.POLLIN)
                self._poller.register(link.monitor, zmq.POLLIN)

    def _is_news(self, link: RouterLink, message: m.ToWorker) -> bool:
        match message:
            case m.Generate(key) | m.Prefill(key):
                link.tag = key >> m.ID_BITS
            case m.RollCall():  # at once, before a request behind it can kill this worker
                link.send([m.Present()])
            case m.Drained():
                link.has_drained = True
            case m.PeerJoined(peer):
                is_new = not self._knows(peer)
                link.peers.add(peer)
                return is_new
            case m.PeerLeft(peer):
                link.peers.discard(peer)
                return not self._knows(peer)
        return True

    def _knows(self, peer: str) -> bool:
        return any(peer in link.peers for link in self._links.values())

    def _on_lost(self, address: Address, link: RouterLink) -> list[m.ToWorker]:
        self._drop(address)
        if not link.is_up:
            logger.warning("the router at %s:%d turned us away; is %s the same?", *address, wire.SECRET_VARIABLE)
            self._retry_at[address] = time.monotonic() + _RETRY_S
        gone: list[m.ToWorker] = [] if link.tag is None else [m.RouterGone(link.tag)]
        return gone + [m.PeerLeft(peer) for peer in link.peers if not self._knows(peer)]

    def _drop(self, address: Address) -> None:
        link = self._links.pop(address)
        self._poller.unregister(link.socket)
        self._poller.unregister(link.monitor)
        link.close()
