"""Presents any number of routers to a worker as one. It knows links by their `send`, and nothing of sockets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton import messages as m

Send = Callable[[list[m.ToRouter]], None]


@dataclass
class _Router:
    tag: int | None = None  # of its ids, once it has said so
    peers: set[str] = field(default_factory=set)
    has_drained: bool = False


class Routers:
    """News of a request goes to the router that sent it, and all other news to every router."""

    def __init__(self) -> None:
        self._routers: dict[Send, _Router] = {}
        self._greeting: Callable[[], list[m.ToRouter]] = list

    def __len__(self) -> int:
        return len(self._routers)

    @property
    def has_drained(self) -> bool:
        """Whether no router has a request here, or will send one."""
        return all(router.has_drained for router in self._routers.values())

    def greet(self, greeting: Callable[[], list[m.ToRouter]]) -> None:
        """Tell this to the routers that are there, and to each that connects from now on."""
        self._greeting = greeting
        self.send(greeting())

    def connect(self, link: Send) -> None:
        self._routers[link] = _Router()
        if greeting := self._greeting():
            link(greeting)

    def disconnect(self, link: Send) -> list[m.ToWorker]:
        """Returns what the worker must be told."""
        router = self._routers.pop(link)
        gone: list[m.ToWorker] = [] if router.tag is None else [m.RouterGone(router.tag)]
        return gone + [m.PeerLeft(peer) for peer in sorted(router.peers) if not self._knows(peer)]

    def send(self, batch: list[m.ToRouter]) -> None:
        tags = [m.router_tag(message) for message in batch]
        for link, router in self._routers.items():
            if own := [message for message, tag in zip(batch, tags, strict=True) if tag in (None, router.tag)]:
                link(own)

    def receive(self, link: Send, batch: list[m.ToWorker]) -> list[m.ToWorker]:
        """Returns what the worker must be told."""
        return [message for message in batch if self._is_news(link, message)]

    def _is_news(self, link: Send, message: m.ToWorker) -> bool:
        router = self._routers[link]
        match message:
            case m.Welcome(tag):
                router.tag = tag
            case m.RollCall():  # at once, before a request behind it can kill this worker
                link([m.Present()])
            case m.Drained():
                router.has_drained = True
            case m.PeerJoined(peer):
                router.peers.add(peer)
            case m.PeerLeft(peer):
                router.peers.discard(peer)
                return not self._knows(peer)
        return True

    def _knows(self, peer: str) -> bool:
        return any(peer in router.peers for router in self._routers.values())
