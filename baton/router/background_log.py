"""Writes the router's log from a thread, so that a slow terminal or a full pipe never holds up a stream."""

import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import Counter

DROPPED = Counter("baton_log_lines_dropped", "Log lines that were lost because the log's reader fell behind")

_MAX_WAITING = 10_000
_FLUSH_S = 1.0
_REST_S = 0.02  # lets lines gather, since waking the writer for each costs the event loop more than the line does


@contextmanager
def logging_in_background(logger: logging.Logger) -> Iterator[None]:
    handlers, queued = logger.handlers, _QueueHandler()

    def write() -> None:
        while record := queued.records.get():
            for handler in handlers:
                handler.handle(record)
            if queued.records.empty():
                time.sleep(_REST_S)

    # The standard QueueListener would wait for ever at exit if nothing reads the log.
    writer = threading.Thread(target=write, name="log", daemon=True)
    writer.start()
    logger.handlers = [queued]
    try:
        yield
    finally:
        logger.handlers = handlers
        with suppress(queue.Full):
            queued.records.put_nowait(None)
        writer.join(_FLUSH_S)


class _QueueHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: queue.Queue[logging.LogRecord | None] = queue.Queue(_MAX_WAITING)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.records.put_nowait(record)
        except queue.Full:
            DROPPED.inc()
