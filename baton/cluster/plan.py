"""Shares one machine among a router and its workers."""

import ctypes
import logging
import os
import subprocess
import sys
from collections import Counter
from itertools import chain
from typing import get_args

from msgspec.structs import replace

from baton.config.schema import GPU_SHARE, RAM_SHARE, Config, Role
from baton.errors import ConfigError
from baton.host_memory import check_host_caches

logger = logging.getLogger(__name__)


def worker_configs(config: Config, gpus: int) -> list[tuple[Role, Config]]:
    """Assigns GPUs to ranks round-robin. Ranks on one device split its memory, and all split the cores."""
    if not config.decode.workers:
        raise ConfigError("decode.workers: at least one decode worker is needed")
    if config.policy.type == "always_remote" and not config.prefill.workers:
        raise ConfigError("policy.type is always_remote, but prefill.workers is 0")
    if not gpus and config.model.device == "auto":
        for key in (f"{role}.gpu" for role in get_args(Role) if config.worker(role).gpu is not None):
            logger.warning("%s has no effect: torch can use no GPU here, and `baton doctor` says why", key)
    roles: list[Role] = [role for role in get_args(Role) for _ in range(config.worker(role).workers)]
    check_host_caches(config.cache.host_gb, len(roles))
    devices: list[list[int | None]] = []  # of each rank of each worker
    ranks = 0
    for role in roles:
        settings = config.worker(role)
        if settings.nodes > 1:
            raise ConfigError(
                f"{role}.nodes is {settings.nodes}, but `baton serve` uses one machine; "
                "for several, use Ray (`baton up`) or the Helm chart"
            )
        if gpus and (settings.gpu or 0) >= gpus:
            raise ConfigError(f"{role}.gpu is {settings.gpu}, but the visible GPUs end at {gpus - 1}")
        first = ranks if settings.gpu is None else settings.gpu
        devices.append([(first + rank) % gpus if gpus else None for rank in range(settings.tp)])
        ranks += settings.tp
    sharers = Counter(chain(*devices))
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    planned = []
    for role, own in zip(roles, devices, strict=True):
        settings = config.worker(role)
        share = settings.memory_fraction or (GPU_SHARE if gpus else RAM_SHARE) / max(sharers[each] for each in own)
        settings = replace(settings, gpu=own[0], memory_fraction=share, threads=settings.threads or threads)
        planned.append((role, replace(config, **{role: settings})))
    return planned


def count_gpus(config: Config) -> int:
    """The GPUs that the workers' torch can use. Counted in a subprocess, so that the launcher never imports torch."""
    if config.model.device == "cpu":
        return 0
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    # device_count alone also counts the GPUs of a driver that is too old to use.
    script = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout)
