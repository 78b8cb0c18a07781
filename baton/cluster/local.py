"""Runs a router and its workers as child processes of this one."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

from baton.cluster.plan import count_gpus, worker_configs
from baton.cluster.ports import router_ports
from baton.cluster.router_query import ask_about_cluster
from baton.config.load import as_overrides
from baton.config.schema import Config
from baton.errors import BatonError
from baton.messages import worker_of

logger = logging.getLogger(__name__)
Popen = Callable[..., subprocess.Popen[bytes]]
_PR_SET_PDEATHSIG = 1
_STOP_GRACE_S = 5
_MAX_RESTART_DELAY_S = 30


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its launcher ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


class _Child:
    def __init__(self, component: str, config: Config, popen: Popen) -> None:
        self.component, self._popen = component, popen
        self._command = [sys.executable, "-m", "baton", component, f"--parent={os.getpid()}"]
        self._command += [f"--set={override}" for override in as_overrides(config)]
        self._delay = 0.0
        self._restart_at: float | None = None
        self._start()

    def keep_alive(self) -> None:
        """Restart it if it has ended, waiting longer each time that it ends soon after starting."""
        now = time.monotonic()
        if self._restart_at is None and self.process.poll() is not None:
            short_lived = now - self._started < 2 * _MAX_RESTART_DELAY_S
            self._delay = min(2 * self._delay + 0.5, _MAX_RESTART_DELAY_S) if short_lived else 0
            self._restart_at = now + self._delay
            logger.warning("%s; restarting it", self.describe_end())
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            self._start()

    def describe_end(self) -> str:
        code = self.process.returncode
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"the {self.component} process {self.process.pid} {cause}"

    def _start(self) -> None:
        # In a session of its own, so that Ctrl-C reaches the launcher alone, which then stops everything.
        quiet_hub = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self.process = self._popen(self._command, stdin=subprocess.DEVNULL, env=quiet_hub, start_new_session=True)
        self._started = time.monotonic()


class LocalCluster:
    """A context manager: no process outlives it."""

    def __init__(self, config: Config, popen: Popen = subprocess.Popen) -> None:
        self._popen, self._ports = popen, ExitStack()
        self.config = self._ports.enter_context(router_ports(config))
        self.gpus = count_gpus(config)
        self._planned = worker_configs(self.config, self.gpus)
        self._children: list[_Child] = []
        self._serving = False
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.config.router.host, self.config.router.host)
        self.host = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if config.security.tls_cert else 'http'}://{self.host}:{self.config.router.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._serving:
            self._stop_router(signal.SIGINT, _STOP_GRACE_S)
        for child in self._children:  # at worst, SIGKILL loses the blocks that a worker is saving
            child.process.kill()
        for child in self._children:
            child.process.wait()
        self._ports.close()

    def drain(self) -> None:
        """Refuse new requests, and return when the others have ended or `router.drain_s` is up."""
        self._stop_router(signal.SIGTERM, self.config.router.drain_s + _STOP_GRACE_S)

    def start(self, on_progress: Callable[[list[dict[str, Any]]], None] = lambda workers: None) -> None:
        """Returns once every worker is ready and every link measured. `on_progress` is given /v1/cluster's workers."""
        for component, config in [("router", self.config), *self._planned]:
            self._children.append(_Child(component, config, self._popen))
        while True:
            for child in self._children:
                if child.process.poll() is not None:
                    raise BatonError(f"{child.describe_end()} while starting")
            workers = ask_about_cluster(self.url).get("workers", [])
            on_progress(workers)
            if self._is_complete(workers):
                self._serving = True
                self._children[0].process.send_signal(signal.SIGUSR1)  # the router now reports that it is ready
                return
            time.sleep(0.1)

    def supervise(self) -> NoReturn:
        while True:
            self.restart_the_dead()
            time.sleep(0.2)

    def restart_the_dead(self) -> None:
        router, *workers = self._children
        if router.process.poll() is not None:
            raise BatonError(router.describe_end())
        for worker in workers:
            worker.keep_alive()

    def _is_complete(self, workers: list[dict[str, Any]]) -> bool:
        """Whether all of this launcher's workers are ready.

        Workers started elsewhere may join the router too, and are not counted.
        """
        pids = {child.process.pid for child in self._children}
        own = {worker_of(each["id"]) for each in workers if each["pid"] in pids}
        ready = [each for each in workers if each["state"] == "ready" and worker_of(each["id"]) in own]
        prefills, decodes = ([each for each in ready if each["role"] == role] for role in ("prefill", "decode"))
        speeds = [decode["links"].get(prefill["id"]) for prefill in prefills for decode in decodes]
        if self.config.transfer.min_gb_per_s and 0 in speeds:
            raise BatonError(f"a link is slower than transfer.min_gb_per_s, {self.config.transfer.min_gb_per_s}")
        planned = sum(each.workers * each.caches for each in (self.config.prefill, self.config.decode))
        return len(ready) >= planned and None not in speeds

    def _stop_router(self, number: signal.Signals, timeout_s: float) -> None:
        router = self._children[0].process
        router.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            router.wait(timeout_s)
