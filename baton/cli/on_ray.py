"""`baton up` and `baton down`."""

import logging
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.logs import LogLevelOption, set_log_level, start_log
from baton.config.load import load_config, load_with_policy_file
from baton.config.no_effect import warn_of_no_effect
from baton.config.schema import Config
from baton.errors import BatonError

logger = logging.getLogger(__name__)
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any setting.")]
_PROGRESS_INTERVAL_S = 1


def up(
    file: Annotated[Path, typer.Argument(help="A YAML or JSON file of settings.")],
    settings: Settings = None,
    log_level: LogLevelOption = None,
) -> None:
    """Start a cluster on Ray, or change a running one to match its file."""
    overrides = [*(settings or []), *start_log("up", log_level)]
    config = load_with_policy_file(file, overrides)
    set_log_level(config.log)
    warn_of_no_effect(config, "up", file, overrides)
    if config.policy.file not in ("", str(file.absolute())):
        logger.warning("on Ray, policy.file is read by `baton up` alone; run it again after an edit")
    _prepare_ray(config)
    from baton.cluster.on_ray.launcher import bring_up

    try:
        urls = bring_up(config, _Progress().show)
    except KeyboardInterrupt:
        raise BatonError("stopped waiting; the cluster goes on starting, and `baton down` stops it") from None
    print(f"Serving {config.model.name} at {', '.join(urls)} (gRPC port {config.router.grpc_port}).")


def down(
    file: Annotated[Path | None, typer.Argument(help="The file that `baton up` was given.")] = None,
    settings: Settings = None,
) -> None:
    """Drain a cluster on Ray, and stop it."""
    config = load_config(file, settings or [])
    _prepare_ray(config)
    from baton.cluster.on_ray.launcher import bring_down

    if not bring_down(config.ray):
        where = f"on the Ray at {config.ray.address}" if config.ray.address else "here, and ray.address is not set"
        raise BatonError(f"no cluster named {config.ray.name} runs {where}")
    print(f"Stopped {config.ray.name}.")


def _prepare_ray(config: Config) -> None:
    if not find_spec("ray"):
        raise BatonError("Ray is not installed; install Baton with its `ray` extra")
    if not config.ray.address:
        from baton.cluster.on_ray.local_ray import keep_ray_on_loopback

        keep_ray_on_loopback()


class _Progress:
    def __init__(self) -> None:
        self._shown: list[str] = []
        self._next = 0.0

    def show(self, states: list[str]) -> None:
        if time.monotonic() >= self._next:
            for state in states:
                if state not in self._shown:
                    print(time.strftime("%H:%M:%S"), state, flush=True)
            self._shown, self._next = states, time.monotonic() + _PROGRESS_INTERVAL_S
