"""A worker as a process: load, register, then loop until told to stop."""

import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch

from baton import messages as m
from baton.config.schema import Config, Role
from baton.errors import ConfigError
from baton.models.registry import load_model
from baton.worker.base import Worker
from baton.worker.switchboard import Switchboard

logger = logging.getLogger(__name__)
_BUSY_WAIT_S = 50e-6
_IDLE_WAIT_S = 0.1
_REPORT_INTERVAL_S = 0.2


def run_worker(kind: type[Worker], role: Role, config: Config) -> None:
    settings = config.worker(role)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    sys.setswitchinterval(2e-4)  # the reader thread should not wait long for the interpreter
    identity = m.Identity(f"{role}-{os.urandom(3).hex()}", role, socket.gethostname(), os.getpid())
    routers = Switchboard(config)
    report = _Reporter(identity, routers)
    routers.wait_for_a_router(1)  # so that it hears of a long download
    report("fetching the model")
    loaded = load_model(
        config.model,
        config.speculation,
        encoder_only=role == "prefill" and config.model.replay_on_generation,
        gpu=settings.gpu or 0,
        progress=lambda done: report(f"reading weights {done:.0%}"),
    )
    worker = kind(identity, loaded, config, report)
    logger.info("%s is ready on %s, with room for %d tokens", identity.id, loaded.device, worker.cache.history_tokens)
    gc.freeze()  # or a full collection would walk the whole model between two steps
    try:
        _serve(worker, routers, _Watchdog(settings.stall_s, settings.heartbeat_file), _Drain(config.router.drain_s))
    finally:
        faulthandler.cancel_dump_traceback_later()
        worker.close()
        routers.close()


class _Watchdog:
    """Ends a wedged process, from a thread that needs no interpreter, so that its requests move and it is restarted."""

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


class _Drain:
    """After SIGTERM, a worker serves what it has until the deadline. The router moves whatever is left."""

    def __init__(self, drain_s: float) -> None:
        self.deadline: float | None = None
        self._drain_s = drain_s
        signal.signal(signal.SIGTERM, self._begin)

    def _begin(self, *_: object) -> None:
        self.deadline = self.deadline or time.monotonic() + self._drain_s


def _serve(worker: Worker, routers: Switchboard, watchdog: _Watchdog, drain: _Drain) -> None:
    farewell: list[m.ToRouter] = []
    routers.greet(lambda: worker.introduction() + farewell)
    wait = 0.0
    while True:
        if outgoing := worker.take_messages():
            routers.send(outgoing)
        if drain.deadline and not farewell:
            logger.info("draining")
            farewell.append(m.Draining())
            routers.send(farewell)
        if drain.deadline and (routers.has_drained or time.monotonic() > drain.deadline):
            return
        for message in routers.receive(wait):
            worker.handle(message)
        progressed = worker.advance()
        if progressed or not worker.engine.busy:
            watchdog.feed()
        wait = 0 if progressed else _BUSY_WAIT_S if worker.busy else _IDLE_WAIT_S


class _Reporter:
    """Tells the router how loading goes: each new activity, and progress within one a few times a second."""

    def __init__(self, identity: m.Identity, routers: Switchboard) -> None:
        self._identity = identity
        self._routers = routers
        self._last = "", 0.0

    def __call__(self, activity: str) -> None:
        verb, now = activity.partition(" ")[0], time.monotonic()
        if verb != self._last[0] or now - self._last[1] > _REPORT_INTERVAL_S:
            self._last = verb, now
            self._routers.greet(lambda: [m.Loading(self._identity, activity)])
            self._routers.receive(0)  # which notices new connections
