"""Starts, changes and stops a cluster through its supervisor."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from msgspec.structs import replace
from ray.exceptions import AuthenticationError, RayError, RayTaskError

from baton.cluster.on_ray.local_ray import LocalRay
from baton.cluster.on_ray.placement import check_settings
from baton.cluster.on_ray.supervisor import HEAD, Supervisor, demand_of, list_nodes
from baton.config.schema import Config, RayConfig
from baton.errors import BatonError, ConfigError

logger = logging.getLogger(__name__)
_SUPERVISOR = "supervisor"
_CONNECT_TIMEOUT_S = 5


def bring_up(config: Config, on_progress: Callable[[list[str]], None]) -> list[str]:
    """Returns the routers' URLs once all is ready. A new cluster that fails is removed; a running one is kept."""
    check_settings(config)
    if Path(config.model.name).is_dir():  # Ray's processes have another working directory
        config = replace(config, model=replace(config.model, name=str(Path(config.model.name).absolute())))
    local = LocalRay(config.ray.name)
    address = config.ray.address or local.address
    try:
        with _connected(address or local.start(), config.ray.name):
            return _apply(config, on_progress)
    except BatonError:
        if not address:
            local.stop()
        raise


def bring_down(settings: RayConfig) -> bool:
    """Returns whether there was a cluster."""
    local = LocalRay(settings.name)
    if not (address := settings.address or local.address):
        return False
    with _connected(address, settings.name):
        if supervisor := _find_supervisor():
            _drain_and_kill(supervisor)
    if not settings.address:
        local.stop()
    return supervisor is not None


def _apply(config: Config, on_progress: Callable[[list[str]], None]) -> list[str]:
    if supervisor := _find_supervisor():
        ray.get(supervisor.apply.remote(config))
        return _wait(supervisor, on_progress)
    demand = demand_of(config)
    demand.check(list_nodes())
    if config.model.device == "auto" and "GPU" not in demand.resources["decode"]:
        logger.warning("Ray has found no GPU, so the workers run on CPUs; `baton doctor` on a node lists its GPUs")
    options = {"name": _SUPERVISOR, "lifetime": "detached", "num_cpus": 0, "resources": {HEAD: 0.001}}
    supervisor = ray.remote(Supervisor).options(**options).remote(config)
    try:
        return _wait(supervisor, on_progress)
    except BatonError:
        _drain_and_kill(supervisor)
        raise


def _wait(supervisor: Any, on_progress: Callable[[list[str]], None]) -> list[str]:
    while True:
        progress = ray.get(supervisor.progress.remote())
        on_progress(progress.states)
        if progress.is_complete:
            return list(progress.urls)
        if progress.failure:
            raise BatonError(progress.failure)
        time.sleep(0.25)


def _find_supervisor() -> Any:
    with suppress(ValueError):
        return ray.get_actor(_SUPERVISOR)
    return None


def _drain_and_kill(supervisor: Any) -> None:
    ray.get(supervisor.drain.remote())
    ray.kill(supervisor)


@contextmanager
def _connected(address: str, namespace: str) -> Iterator[None]:
    _check_reachable(address)
    try:
        ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        raise BatonError(f"cannot join Ray at {address}: {error}") from error
    try:
        yield
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, BatonError):
            raise error.cause from None
        raise BatonError(f"the cluster's supervisor failed: {error}") from error
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails at once where `ray.init` would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.netloc != address:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError as error:
        raise ConfigError(f"ray.address: expected host:port, not {address!r}") from error
    except OSError as error:
        raise ConfigError(f"ray.address: no Ray answers at {address}: {error.strerror or error}") from error
