"""A Ray of one node on loopback, for a config without `ray.address`.

Run as a program, this module keeps that Ray alive.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil

from baton.errors import BatonError

_STOP_TIMEOUT_S = 30


def keep_ray_on_loopback() -> None:
    """Call it before importing Ray, which otherwise replaces 127.0.0.1 with this machine's address."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


class LocalRay:
    def __init__(self, name: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self._record = state / "baton" / f"ray-{quote(name, safe='')}.json"

    @property
    def address(self) -> str | None:
        """The local Ray's address, or None if it is not running."""
        return json.loads(self._record.read_text())["address"] if self._holder() else None

    def start(self) -> str:
        self._record.parent.mkdir(parents=True, exist_ok=True)
        log_path = self._record.with_suffix(".log")
        with log_path.open("w") as log:
            holder = subprocess.Popen(
                [sys.executable, "-m", __name__, self._record],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while not (address := self.address):
                if holder.poll() is not None:
                    raise BatonError(f"Ray did not start; see {log_path}")
                time.sleep(0.1)
        except BaseException:
            holder.terminate()
            raise
        return address

    def stop(self) -> None:
        if holder := self._holder():
            family = [holder, *holder.children(recursive=True)]
            holder.terminate()
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            while self._holder() and time.monotonic() < deadline:
                time.sleep(0.1)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._record.unlink(missing_ok=True)

    def _holder(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, psutil.Error):
            process = psutil.Process(json.loads(self._record.read_text())["pid"])
            if process.cmdline()[-2:] == [__name__, str(self._record)]:  # the kernel may have reused the id
                return process
        return None


def _hold(record: Path) -> None:
    keep_ray_on_loopback()
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - Ray's default would lower our priority
    import ray

    context = ray.init("local", include_dashboard=False, log_to_driver=False)
    draft = record.with_suffix(".new")
    draft.write_text(json.dumps({"pid": os.getpid(), "address": context.address_info["gcs_address"]}))
    draft.replace(record)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # Ray stops its processes at exit
    while True:
        signal.pause()


if __name__ == "__main__":
    _hold(Path(sys.argv[1]))
