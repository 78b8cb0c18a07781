"""`baton serve`."""

import logging
import signal
import time
from contextlib import suppress
from typing import Any

from baton.cluster.local import LocalCluster
from baton.config.schema import Config
from baton.hub import model_folder

logger = logging.getLogger(__name__)
_PROGRESS_INTERVAL_S = 2


def serve(config: Config) -> None:
    with suppress(KeyboardInterrupt), LocalCluster(config) as cluster:
        # Download the model before starting the workers: it then happens once, and the hub's progress bars are visible.
        model_folder(config.model.name, with_weights=config.model.weights == "checkpoint")
        logger.info("starting %d prefill and %d decode workers", config.prefill.workers, config.decode.workers)
        if config.router.addresses:
            logger.warning("the workers join only router.addresses, so this waits unless its own router is listed")
        try:
            cluster.start(_Progress().show)
            grpc_address = f"{cluster.host}:{cluster.config.router.grpc_port}"
            where = f"at {cluster.url} (gRPC {grpc_address}), on the {'GPU' if cluster.gpus else 'CPU'}"
            print(f"Serving {config.model.name} {where}. Ctrl-C stops it.", flush=True)
            cluster.supervise()
        except SystemExit:  # SIGTERM
            cluster.drain()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short


class _Progress:
    """Plain lines rather than a bar, because the workers write to the same terminal."""

    def __init__(self) -> None:
        self._shown: dict[str, tuple[str, float]] = {}

    def show(self, workers: list[dict[str, Any]]) -> None:
        now = time.monotonic()
        for worker in workers:
            if activity := worker.get("loading"):
                last, when = self._shown.get(worker["id"], ("", 0.0))
                is_new = activity.partition(" ")[0] != last.partition(" ")[0]
                if is_new or (activity != last and now - when > _PROGRESS_INTERVAL_S):
                    self._shown[worker["id"]] = activity, now
                    logger.info("%s: %s", worker["id"], activity)
