"""A worker as a process: load, register, then loop until told to stop."""

import gc
import logging
import os
import socket
import sys
import time

import torch

from baton import messages as m
from baton.config.schema import Config, Role
from baton.models.registry import load_model
from baton.worker.base import Worker
from baton.worker.link import LinkLostError, RouterLink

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
    link = RouterLink(config)
    report = _Reporter(identity, link)
    report("fetching the model")
    loaded = load_model(
        config.model, gpu=settings.gpu or 0, progress=lambda done: report(f"reading weights {done:.0%}")
    )
    worker = kind(identity, loaded, config, report)
    logger.info("%s is ready on %s, with room for %d tokens", identity.id, loaded.device, worker.cache.history_tokens)
    gc.freeze()  # or a full collection would walk the whole model between two steps
    try:
        _serve(worker, link)
    finally:
        worker.close()
        link.close()


def _serve(worker: Worker, link: RouterLink) -> None:
    worker.register()
    wait = 0.0
    while True:
        if outgoing := worker.take_messages():
            link.send(outgoing)
        try:
            for message in link.receive(wait):
                worker.handle(message)
        except LinkLostError:
            logger.warning("lost the router; dropping its requests and registering again")
            worker.register()
        wait = 0 if worker.advance() else _BUSY_WAIT_S if worker.busy else _IDLE_WAIT_S


class _Reporter:
    """Tells the router how loading goes: each new activity, and progress within one a few times a second."""

    def __init__(self, identity: m.Identity, link: RouterLink) -> None:
        self._identity = identity
        self._link = link
        self._last = "", 0.0

    def __call__(self, activity: str) -> None:
        verb, now = activity.partition(" ")[0], time.monotonic()
        if verb != self._last[0] or now - self._last[1] > _REPORT_INTERVAL_S:
            self._last = verb, now
            self._link.send([m.Loading(self._identity, activity)])
