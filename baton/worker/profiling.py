"""Profiles a live rank when it gets SIGUSR1."""

import logging
import signal
import tempfile
import time

from torch.profiler import profile

logger = logging.getLogger(__name__)
_DURATION_S = 2


class Profiler:
    def __init__(self) -> None:
        self._was_asked = False
        self._running: tuple[profile, float] | None = None  # and when it is to stop
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_was_asked", True))

    def advance(self) -> None:
        if self._was_asked and not self._running:
            trace = profile()
            trace.start()
            self._running = trace, time.monotonic() + _DURATION_S
        elif self._running and time.monotonic() > self._running[1]:
            trace, path = self._running[0], tempfile.mkdtemp(prefix="baton-profile-") + "/trace.json"
            self._was_asked, self._running = False, None
            trace.stop()
            trace.export_chrome_trace(path)
            logger.warning("wrote a profile to %s", path)
