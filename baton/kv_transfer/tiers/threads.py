"""Threads for a tier. Unlike those of `ThreadPoolExecutor`, one that hangs on a disk does not keep the process."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import starmap
from queue import SimpleQueue
from typing import Any

from baton.kv_transfer.tiers.tier import READERS, Submit, Threads


def start_threads(name: str) -> Threads:
    return Threads(_start(f"{name}-keeper", 1), _start(f"{name}-reader", READERS), time.time)


def _start(name: str, count: int) -> Submit:
    jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(job: Callable[[], Any]) -> Future[Any]:
        jobs.put((job, future := Future[Any]()))
        return future

    def serve() -> None:
        deque(starmap(run_into, iter(jobs.get, None)), maxlen=0)  # a loop's variable would keep the last job's tier

    for _ in range(count):
        threading.Thread(target=serve, name=name, daemon=True).start()
        weakref.finalize(submit, jobs.put, None)
    return submit


def run_into(job: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
