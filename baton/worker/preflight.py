"""Tries in seconds what would otherwise fail only after the weights have been read. `baton doctor` does the same."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing

import torch

from baton.config.schema import Config
from baton.distributed.process_group import ProcessGroup, Ranks
from baton.errors import ConfigError
from baton.host_memory import check_host_caches
from baton.kernels import hardware
from baton.kv_transfer import cuda_driver
from baton.kv_transfer.agent import Agent, LinkError
from baton.kv_transfer.rdma import check_rdma
from baton.kv_transfer.reader import Reader
from baton.messages import Endpoint

logger = logging.getLogger(__name__)
_HANG_S = 180.0  # NCCL may take a minute to connect a large group
_ROUNDS = 10
_TIMED_BYTES = {"cuda": 16 << 20, "cpu": 1 << 16}  # from each rank


def checks(config: Config, ranks: Ranks, device: torch.device) -> dict[str, Callable[[], str]]:
    """By name. Each says what it found, or raises ConfigError. All of a worker's ranks must run them together."""
    transfer, on_gpu = config.transfer, device.type == "cuda"
    staging_bytes = transfer.parcel_kib * 1024 * (transfer.staging_parcels + 1)
    return {
        "device": lambda: _check_device(device),
        "host memory": lambda: check_host_caches(config.cache.host_gb),
        "RDMA": lambda: check_rdma(
            transfer, staging_bytes, on_gpu=on_gpu, has_dma_buf=on_gpu and cuda_driver.has_dma_buf(device)
        ),
        "collectives": lambda: _check_collectives(ranks.all, device),
        "staging": lambda: _check_staging(config, staging_bytes, ranks.replica, device),
    }


def run_checks(config: Config, ranks: Ranks, device: torch.device) -> None:
    found = [f"{name}: {check()}" for name, check in checks(config, ranks, device).items()]
    logger.log(logging.DEBUG if ranks.all.rank else logging.INFO, "checked %s", "; ".join(found))


def _check_device(device: torch.device) -> str:
    hardware.check_card(device)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _check_collectives(group: ProcessGroup, device: torch.device) -> str:
    if not group.communicates:
        return "none, with one rank"
    alarm = threading.Timer(_HANG_S, _give_up)  # a collective that cannot connect blocks, and cannot be interrupted
    alarm.daemon = True
    alarm.start()
    try:
        own, total = torch.full((group.size, 16), 1.0 + group.rank, device=device), sum(range(1 + group.size))
        results = group.all_reduce(own) - total, group.reduce_scatter(own) - total, group.broadcast(own) - 1
        if any(each.any() for each in results):
            raise ConfigError("a collective between the ranks gave a wrong result")
        small, large = (_gather_s(group, size, device) for size in (16, _TIMED_BYTES[device.type]))
    except RuntimeError as error:
        raise ConfigError(f"a collective between the ranks failed: {error}") from error
    finally:
        alarm.cancel()
    speed = (group.size - 1) * _TIMED_BYTES[device.type] / large
    library = "NCCL" if group.fits_graphs else "gloo"
    return f"{group.size} ranks by {library}, {small * 1e6:.0f} µs each, {speed / 1e9:.3g} GB/s into a rank"


def _gather_s(group: ProcessGroup, size: int, device: torch.device) -> float:
    own = torch.zeros(size, dtype=torch.uint8, device=device)
    for rounds in (1, _ROUNDS):
        began = time.perf_counter()
        for _ in range(rounds):
            gathered = group.all_gather(own)
        gathered[0, 0].item()
    return (time.perf_counter() - began) / _ROUNDS


def _give_up() -> None:
    logger.error("the ranks' first collectives have not ended in %.0f s. NCCL_DEBUG=INFO shows what they try", _HANG_S)
    os._exit(1)


def _check_staging(config: Config, size: int, group: ProcessGroup, device: torch.device) -> str:
    """Ranks that share a cache also read each other's staging."""
    settings, buffer = config.transfer, cuda_driver.shareable_bytes(size, device)
    found = f"{size / 1e6:.0f} MB registered with NIXL"
    with closing(Reader(Agent(uuid.uuid4().hex, buffer, settings.interfaces), device, size)) as reader:
        if group.size == 1:
            return found
        buffer[0] = group.rank
        buffer[0].item()
        problem = ""
        for sibling, endpoint in enumerate(group.exchange(reader.endpoint, Endpoint)):
            if sibling != group.rank and not problem:
                reader.add_peer(str(sibling), endpoint)
                try:
                    reader.read(str(sibling), 0, 1, 1).result(settings.timeout_s)
                    cause = "" if buffer[1] == sibling else "the bytes were wrong"
                except (LinkError, TimeoutError) as error:
                    cause = str(error) or "it timed out"
                problem = cause and f"rank {group.rank} cannot read from rank {sibling} by NIXL: {cause}"
        if problem := next(filter(None, group.exchange(problem, str)), ""):
            raise ConfigError(f"transfer.interfaces: {problem}")
    return f"{found}, which the ranks can read from each other"
