"""Finds the routers that a worker should join."""

import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from baton.config.schema import RouterConfig
from baton.errors import ConfigError

Address = tuple[str, int]
_LOOKUP_INTERVAL_S = 2


class RouterFinder:
    """A name stands for all its addresses, as a headless service's does. Lookups can block, so a thread makes them."""

    def __init__(self, settings: RouterConfig) -> None:
        self.addresses: frozenset[Address] = frozenset()
        self._settings = settings
        self._found: dict[Address, set[Address]] = {}
        threading.Thread(target=self._run, args=(self._names(),), name="router-finder", daemon=True).start()

    def _names(self) -> list[Address]:
        listed, port = self._settings.addresses, self._settings.worker_port
        if listed.startswith("/"):
            try:
                listed = Path(listed).read_text("utf-8-sig", "replace")
            except OSError as error:
                raise ConfigError(f"router.addresses: cannot read {listed}: {error.strerror}") from error
        names = [_parse(entry.strip(), port) for entry in ",".join(listed.splitlines()).split(",") if entry.strip()]
        return names if names or self._settings.addresses else [(self._settings.worker_host, port)]

    def _run(self, names: list[Address]) -> None:
        while True:
            for host, port in names:
                with suppress(OSError, UnicodeError):  # the last answer stands
                    answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                    family = min(answer[0] for answer in answers)  # one router may have an address in each
                    self._found[host, port] = {(str(each[4][0]), port) for each in answers if each[0] == family}
            self.addresses = frozenset().union(*(self._found.get(name, ()) for name in names))
            time.sleep(_LOOKUP_INTERVAL_S)
            with suppress(ConfigError):  # the last good list stands
                names = self._names()


def _parse(entry: str, default_port: int) -> Address:
    try:
        parts = urlsplit(f"//{entry}")
        if parts.hostname and parts.netloc == entry:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise ConfigError(f"router.addresses: expected host or host:port, not {entry!r}")
