"""Keeps a worker connected to every router that it can find."""

import logging
import time

import zmq

from baton import messages as m
from baton import wire
from baton.config.schema import Config
from baton.worker.discovery import Address, RouterFinder
from baton.worker.link import RouterLink
from baton.worker.routers import Routers

logger = logging.getLogger(__name__)
_RETRY_S = 2


class RouterConnections:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._finder = RouterFinder(config.router)
        self._links: dict[Address, RouterLink] = {}
        self._retry_at: dict[Address, float] = {}
        self._poller = zmq.Poller()
        self.routers = Routers()

    def wake_for(self, socket: zmq.Socket[bytes]) -> None:
        """Make `receive` return when this socket has a message."""
        self._poller.register(socket, zmq.POLLIN)

    def wait_for_a_router(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not self.routers:
            self.receive(0.01)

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
                self.routers.connect(link.send)
            if link.socket in ready and link.is_up:
                received += self.routers.receive(link.send, link.receive())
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

    def _on_lost(self, address: Address, link: RouterLink) -> list[m.ToWorker]:
        self._drop(address)
        if link.is_up:
            return self.routers.disconnect(link.send)
        logger.warning("the router at %s:%d turned us away; is %s the same?", *address, wire.SECRET_VARIABLE)
        self._retry_at[address] = time.monotonic() + _RETRY_S
        return []

    def _drop(self, address: Address) -> None:
        link = self._links.pop(address)
        self._poller.unregister(link.socket)
        self._poller.unregister(link.monitor)
        link.close()
