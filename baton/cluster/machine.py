"""What this machine offers a worker."""

import platform
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ("baton-serve", "torch", "triton", "nixl", "ray", "grpcio", "pyzmq")


def versions() -> dict[str, str]:
    def version(package: str) -> str:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return "not installed"

    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def gpus() -> list[str]:
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        for card in cards
    ]


def network_devices() -> list[str]:
    """Those that are up."""
    devices = psutil.net_if_stats().items()
    return [f"{name}, {stats.speed} Mb/s" if stats.speed else name for name, stats in devices if stats.isup]


def rdma_ports(devices: Path = Path("/sys/class/infiniband")) -> list[str]:
    """Each is named as `transfer.interfaces` takes it."""

    def read(port: Path, attribute: str) -> str:
        try:
            return (port / attribute).read_text().strip().rpartition(": ")[2]  # a state reads "4: ACTIVE"
        except OSError:
            return f"unknown {attribute}"

    return [
        f"{port.parents[1].name}:{port.name}, {', '.join(read(port, each) for each in ('link_layer', 'state', 'rate'))}"
        for port in sorted(devices.glob("*/ports/*"))
    ]
