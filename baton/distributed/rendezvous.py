"""Starts a node's ranks, and joins all of a worker's in torch.distributed."""

import logging
import os
import socket
import subprocess
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import asdict, replace

from baton.config.load import as_overrides
from baton.config.schema import GPU_SHARE, LAYOUT_KEYS, RAM_SHARE, Config, Role
from baton.distributed.device import choose_device
from baton.distributed.process_group import ONE_RANK, ProcessGroup, Ranks
from baton.distributed.rank_channel import Full, Hello, RankChannel, Welcome
from baton.errors import BatonError, ConfigError
from baton.wire import interface_of

logger = logging.getLogger(__name__)
# One rank may load for far longer than another. Dead or stuck ranks are caught by the rank channel and the watchdog
# instead.
_PATIENCE = timedelta(days=7)
_COMMON_KEYS = (*LAYOUT_KEYS, "max_running", "step_tokens", "cache_tokens", "cuda_graphs")


class Rendezvous(NamedTuple):
    worker: str  # its id
    config: Config  # with this rank's GPU, memory and threads
    ranks: Ranks = ONE_RANK
    channel: RankChannel | None = None


def rendezvous(config: Config, role: Role, local_rank: int, payload_type: Any) -> Rendezvous:
    """A node's first rank starts its others. Returns when all ranks have joined. `payload_type` is `RankChannel`'s."""
    settings, worker = config.worker(role), f"{role}-{os.urandom(3).hex()}"
    if settings.tp == 1:
        return Rendezvous(worker, config)
    if settings.nodes > 1 and not (settings.first_node and settings.rank_port):
        raise ConfigError(f"{role}.nodes is {settings.nodes}, so {role}.first_node and {role}.rank_port must be set")
    rank = settings.node * settings.ranks_per_node + local_rank
    device = choose_device(config.model, settings.gpu or 0)
    if device.type == "cuda":
        device = choose_device(config.model, (device.index + local_rank) % torch.cuda.device_count())
    host = settings.first_node if settings.nodes > 1 else "127.0.0.1"
    port = settings.rank_port if settings.nodes > 1 or local_rank else 0
    channel: RankChannel[Any] = RankChannel(config, rank, host, port, payload_type)
    for_children = replace(config, **{role: replace(settings, rank_port=channel.port)})
    children = [] if local_rank else [_start(for_children, role, each) for each in range(1, settings.ranks_per_node)]
    if rank:
        if not local_rank:
            logger.info("waiting for rank 0 at %s:%d, and for the other nodes", channel.host, channel.port)
        channel.send(Hello(rank, _common_settings(config, role)))
        welcome = _await_welcome(channel, children)
        worker, store = welcome.worker, dist.TCPStore(host, welcome.store_port, timeout=_PATIENCE)
    else:
        _await_hellos(channel, children, settings.tp, _common_settings(config, role))
        store = _open_store(channel.address)
        channel.send(Welcome(worker, store.port))
    process_group, sharers = join(store, rank, settings.tp, channel.address, device)
    own = replace(
        settings,
        gpu=device.index,
        memory_fraction=settings.memory_fraction or (GPU_SHARE if device.type == "cuda" else RAM_SHARE) / sharers,
        threads=settings.threads or max(1, len(os.sched_getaffinity(0)) // settings.ranks_per_node),
    )
    return Rendezvous(worker, replace(config, **{role: own}), Ranks.of(process_group, settings), channel)


def join(store: dist.Store, rank: int, size: int, address: str, device: torch.device) -> tuple[ProcessGroup, int]:
    """Also returns how many ranks share this one's device. NCCL refuses such ranks, so they use gloo."""
    if interface := interface_of(address):  # otherwise gloo and NCCL would pick an interface by the host's name
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    hosts, on_gpu = dist.group.WORLD, device.type == "cuda"
    place = f"GPU {torch.cuda.get_device_properties(device).uuid}" if on_gpu else f"CPU {address}"
    places = ProcessGroup(rank, size, hosts=hosts).exchange(place)
    if len({each[:3] for each in places}) > 1:
        raise ConfigError("model.device: some of the worker's ranks have a GPU, and some have none")
    if on_gpu and len(set(places)) == size:
        return ProcessGroup(rank, size, dist.new_group(backend="nccl", timeout=_PATIENCE), hosts), 1
    if on_gpu and not rank:
        logger.warning("%d ranks share %d GPUs, so they use gloo and no CUDA graphs: slow", size, len(set(places)))
    return ProcessGroup(rank, size, hosts, hosts), places.count(place)


def _start(config: Config, role: Role, local_rank: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "baton", role, f"--parent={os.getpid()}", f"--local-rank={local_rank}"]
    return subprocess.Popen(command + [f"--set={each}" for each in as_overrides(config)], stdin=subprocess.DEVNULL)


def _common_settings(config: Config, role: Role) -> dict[str, Any]:
    """The settings that decide a rank's collectives and staging slots, and so must be equal on all ranks.

    The model may lie in another folder on each node.
    """
    sections = {"model": config.model, "speculation": config.speculation}
    settings = {f"{name}.{key}": value for name, each in sections.items() for key, value in asdict(each).items()}
    del settings["model.name"]
    settings |= {f"transfer.{key}": getattr(config.transfer, key) for key in ("parcel_kib", "staging_parcels")}
    settings |= {f"{role}.{key}": getattr(config.worker(role), key) for key in _COMMON_KEYS}
    if role == "prefill":  # one that could become a decode worker also warms up and captures decode steps
        settings["whether decode has prefill's layout"] = not config.why_roles_are_fixed()
    return settings


def _await_hellos(
    channel: RankChannel, children: list[subprocess.Popen[bytes]], size: int, settings: dict[str, Any]
) -> None:
    missing = set(range(1, size))
    if len(missing) > len(children):
        logger.info("waiting on %s:%d for the ranks of the other nodes", channel.host, channel.port)
    while missing:
        _check(children)
        for hello in (each for each in channel.receive(0.1) if isinstance(each, Hello)):
            for key, value in settings.items():
                if (theirs := hello.settings.get(key)) != value:
                    raise ConfigError(f"{key} is {value} on rank 0, and {theirs} on rank {hello.rank}")
            if hello.rank not in missing:
                raise ConfigError(f"two processes claim rank {hello.rank}; each node needs its own number")
            missing.remove(hello.rank)


def _await_welcome(channel: RankChannel, children: list[subprocess.Popen[bytes]]) -> Welcome:
    while True:
        _check(children)
        for message in channel.receive(0.1):
            if isinstance(message, Welcome):
                return message
            if isinstance(message, Full):
                raise ConfigError(
                    f"the worker at {channel.host}:{channel.port} has all its ranks; give each its own rank_port"
                )


def _check(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        if child.poll() is not None:
            raise BatonError(f"the process {child.pid} of another rank ended with status {child.returncode}")


def _open_store(address: str) -> dist.TCPStore:
    """Opens torch's TCPStore on our own socket, because by default it listens on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, timeout=_PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )
