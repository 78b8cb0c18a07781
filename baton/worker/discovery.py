"""Finds the routers that a worker should join."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from baton.config.schema import RouterConfig
from baton.errors import ConfigError

Address = tuple[str, int]
_LOOKUP_INTERVAL_S = 2


class RouterFinder:
    """A name stands for all its addresses, as a headless service's does. Lookups can block, so a thread makes them."""

    def __init__(self, settings: RouterConfig) -> None:
        self.addresses: frozenset[Address] = frozenset()
        names = [
            _parse(entry.strip(), settings.worker_port) for entry in settings.addresses.split(",") if entry.strip()
        ]
        self._found: dict[Address, set[Address]] = {}
        arguments = (names or [(settings.worker_host, settings.worker_port)],)
        threading.Thread(target=self._run, args=arguments, name="router-finder", daemon=True).start()

    def _run(self, names: list[Address]) -> None:
        while True:
            for host, port in names:
                with suppress(OSError, UnicodeError):  # the last answer stands
                    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                    family = min(answer[0] for answer in answers)  # one router may have an address in each
                    self._found[host, port] = {(str(each[4][0]), port) for each in answers if each[0] == family}
            self.addresses = frozenset().union(*self._found.values())
            time.sleep(_LOOKUP_INTERVAL_S)


def _parse(entry: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ConfigError(f"router.addresses: expected host or host:port, not {entry!r}")
