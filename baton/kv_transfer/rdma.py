"""Finds out whether a worker can use its machine's RDMA ports. UCX and NCCL would take TCP instead, and say nothing."""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from baton.config.schema import Config, TransferConfig
from baton.errors import ConfigError

ROOT = Path("/")
_PEER_MEMORY = ("sys/module/nvidia_peermem", "sys/kernel/mm/memory_peers/nv_mem")
_CAP_IPC_LOCK = 14
_QUEUE_BYTES = 512 << 20  # allowed for the queues and buffers that UCX and NCCL lock
_RDMA_TRANSPORT = re.compile(r"all|ib|srd|(rc|dc)(_.+)?")  # of those that UCX_TLS may name


class Port(NamedTuple):
    folder: Path

    @property
    def name(self) -> str:
        """As `transfer.interfaces` expects it."""
        return f"{self.folder.parents[1].name}:{self.folder.name}"

    def read(self, attribute: str) -> str:
        return _read(self.folder / attribute).rpartition(": ")[2] or f"unknown {attribute}"  # a state reads "4: ACTIVE"

    def obstacle(self) -> str | None:
        """A container sees its machine's ports, even those that it was not given."""
        files = [ROOT / "dev/infiniband" / each.name for each in self.folder.glob("../../device/infiniband_verbs/*")]
        if not any(os.access(file, os.R_OK | os.W_OK) for file in files):
            return "has no file in /dev/infiniband that this process may open (in the chart, set rdmaResource)"
        devices = {_read(each) for each in self.folder.glob("gid_attrs/ndevs/*")}
        if self.read("link_layer") == "Ethernet" and not devices & psutil.net_if_stats().keys():
            return "is RoCE, and its network device is not here (in the chart, set networks or hostNetwork)"
        return None


def ports() -> list[Port]:
    return [Port(folder) for folder in sorted(ROOT.glob("sys/class/infiniband/*/ports/*"))]


def for_other_nodes(config: Config, network_device: str | None) -> Config:
    """For a worker whose KV must leave its node: replaces the default `lo` with that device, and any RDMA ports."""
    transfer = config.transfer
    if transfer.interfaces != "lo" or network_device in (None, "lo"):
        return config
    wanted = [] if transfer.allow_tcp or config.model.device == "cpu" else _active_ports() or ports()
    named = [port for port in wanted if not port.obstacle()] or wanted  # if none can be used, the check says why
    interfaces = ",".join([str(network_device), *(port.name for port in named)])
    return replace(config, transfer=replace(transfer, interfaces=interfaces))


def check_rdma(settings: TransferConfig, staging_bytes: int, *, on_gpu: bool, has_dma_buf: bool) -> str:
    """Says how KV will leave this machine, or raises if that would be by TCP although RDMA is there or named.

    A worker on a CPU is too slow for that to matter.
    """
    if settings.interfaces == "lo":
        return "not needed, as transfer.interfaces is lo"
    names, active = settings.interfaces.split(","), _active_ports()
    wanted = [port for port in ports() if "all" in names or port.name in names]
    absent = [name for name in names if ":" in name and name not in {port.name for port in wanted}]
    if not (active or wanted or absent):
        return "no port is active, so KV leaves this machine by TCP"
    named = [port for port in wanted if port in active]
    usable = [port.name for port in named if not port.obstacle()]
    has_peer_memory = any((ROOT / path).exists() for path in _PEER_MEMORY)
    if wanted and not named:
        problem = f"{wanted[0].name} is {wanted[0].read('state')}, and not ACTIVE"
    elif absent and not named:
        problem = f"transfer.interfaces names {absent[0]}, which is not here"
    elif not named:
        problem = f"transfer.interfaces is {settings.interfaces}: set it to all, or name {active[0].name}"
        problem += f", which also {obstacle}" if (obstacle := active[0].obstacle()) else ""
    elif not usable:
        problem = f"{named[0].name} {named[0].obstacle()}"
    elif not _allows_rdma(transports := os.environ.get("UCX_TLS", "all")):
        problem = f"UCX_TLS is {transports}"
    elif (limit := lockable_bytes()) is not None and limit < staging_bytes + _QUEUE_BYTES:
        problem = (
            f"this process may lock only {limit >> 20} MiB, of the {staging_bytes + _QUEUE_BYTES >> 20} that it needs: "
            "raise `ulimit -l` or the container runtime's limit (in the chart, runAsRoot also lifts it)"
        )
    elif on_gpu and not (has_peer_memory or has_dma_buf):
        problem = "no card can register GPU memory: load nvidia_peermem, or use the open kernel module for its dma-buf"
    else:
        ways = [way for way, works in (("nvidia_peermem", has_peer_memory), ("dma-buf", has_dma_buf)) if works]
        lost = absent + [port.name for port in wanted if port.name in names and port.name not in usable]
        found = ", ".join(usable) + (f", but not {' or '.join(lost)}" if lost else "")
        return found + (f"; GPU memory registers by {' or '.join(ways)}" if on_gpu else "")
    if settings.allow_tcp or not on_gpu:
        return f"not used: {problem}"
    raise ConfigError(
        f"KV would leave this machine by TCP, and not by RDMA: {problem}. transfer.allow_tcp accepts that"
    )


def lockable_bytes() -> int | None:
    """Raises this process's limit as far as it may, and returns it. None if there is no limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft != hard:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    effective = re.search(r"CapEff:\s*(\w+)", _read(ROOT / "proc/self/status"))
    is_exempt = effective and int(effective[1], 16) >> _CAP_IPC_LOCK & 1
    return None if is_exempt or hard == resource.RLIM_INFINITY else hard


def _active_ports() -> list[Port]:
    return [port for port in ports() if port.read("state") == "ACTIVE"]


def _allows_rdma(transports: str) -> bool:
    names = transports.removeprefix("^").split(",")
    if transports.startswith("^"):
        return not {"ib", "rc"} & set(names)
    return any(map(_RDMA_TRANSPORT.fullmatch, names))


def _read(path: Path) -> str:
    with suppress(OSError):  # as for an unused entry of a port's table of addresses
        return path.read_text().strip()
    return ""
