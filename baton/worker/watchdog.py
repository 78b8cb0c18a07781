"""Ends a wedged process, from a thread that needs no interpreter, so that its requests move and it is restarted."""

import faulthandler
import time
from pathlib import Path

from baton.errors import ConfigError


class Watchdog:
    def __init__(self, stall_s: float, heartbeat_file: str) -> None:
        self._stall_s = stall_s
        self._heartbeat_file = heartbeat_file
        self._next_feed = 0.0

    def feed(self) -> None:
        if (now := time.monotonic()) > self._next_feed:  # each feed starts a thread
            self._next_feed = now + self._stall_s / 10
            faulthandler.dump_traceback_later(self._stall_s * 1.1, exit=True)
            if self._heartbeat_file:
                try:
                    Path(self._heartbeat_file).touch()
                except OSError as error:
                    raise ConfigError(f"cannot touch the heartbeat_file {error.filename}: {error.strerror}") from error

    def stop(self) -> None:
        faulthandler.cancel_dump_traceback_later()
