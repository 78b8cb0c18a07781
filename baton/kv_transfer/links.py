"""Keeps watch on the paths to a worker's peers: UCX neither reports a slow transport nor notices a silent one."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from baton.config.schema import TransferConfig
from baton.kv_transfer.staging import Staging
from baton.kv_transfer.transport import Transport
from baton.messages import Endpoint

logger = logging.getLogger(__name__)
_PROBE_INTERVAL_S = 1.0
_SLOW_LINK_INTERVAL_S = 30.0
_SMALL_PROBE_BYTES = 256


@dataclass
class _Link:
    endpoint: Endpoint
    parcel_bytes: int
    is_probed: bool = False
    probe: Future[float] | None = None
    due: float = 0.0  # when the probe times out, or the next one starts


class LinkMonitor:
    """A new or broken link is timed with a whole parcel. A working one is only touched."""

    def __init__(
        self, transport: Transport, staging: Staging, settings: TransferConfig, clock: Callable[[], float]
    ) -> None:
        self.speeds: dict[str, float] = {}  # bytes a second, once known; 0 while the link is broken
        self._transport = transport
        self._clock = clock
        self._staging = staging
        self._settings = settings
        self._links: dict[str, _Link] = {}

    def add(self, peer: str, endpoint: Endpoint, *, is_probed: bool) -> None:
        """Every router announces a peer, and again when its role changes."""
        if peer not in self._links or self._links[peer].endpoint != endpoint:
            self._transport.add_peer(peer, endpoint)
            self._links[peer] = _Link(endpoint, min(endpoint.parcel_bytes, self._staging.slot_bytes))
        self._links[peer].is_probed = is_probed
        if not is_probed:
            self.speeds.pop(peer, None)

    def remove(self, peer: str) -> None:
        self._transport.remove_peer(peer)
        self._links.pop(peer, None)
        self.speeds.pop(peer, None)

    def forget_speeds(self) -> None:
        self.speeds.clear()
        for link in self._links.values():
            link.probe, link.due = None, 0.0

    def advance(self) -> None:
        now = self._clock()
        for peer, link in self._links.items():
            if not link.is_probed:
                link.probe, link.due = None, 0.0
            elif link.probe is None:
                if now >= link.due:
                    link.probe, link.due = self._probe(peer, link), now + self._settings.timeout_s
            elif link.probe.done() or now > link.due:
                link.due, link.probe = now + self._judge(peer, link, link.probe), None

    def _probe(self, peer: str, link: _Link) -> Future[float]:
        if self.speeds.get(peer):
            return self._transport.read(peer, 0, self._staging.probe_slot, _SMALL_PROBE_BYTES)
        return self._transport.measure(peer, self._staging.probe_slot, link.parcel_bytes)

    def _judge(self, peer: str, link: _Link, probe: Future[float]) -> float:
        """Returns the time until the next probe."""
        if not probe.done() or probe.exception():
            if self.speeds.get(peer) != 0:
                logger.warning("cannot read from %s: %s", peer, probe.exception() if probe.done() else "timed out")
            self._transport.reset(peer)
            self.speeds[peer] = 0
        elif not self.speeds.get(peer):
            speed = self.speeds[peer] = link.parcel_bytes / probe.result()
            if speed < self._settings.min_gb_per_s * 1e9:
                logger.error("reads from %s run at %.2f GB/s, below transfer.min_gb_per_s", peer, speed / 1e9)
                self.speeds[peer] = 0
                return _SLOW_LINK_INTERVAL_S
        return _PROBE_INTERVAL_S
