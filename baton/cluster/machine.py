"""What this machine offers a worker."""

import platform
from importlib import metadata
from pathlib import Path

import psutil

_PACKAGES = ("baton-serve", "torch", "triton", "nixl", "ray", "grpcio", "pyzmq", "tokenizers")


def versions() -> dict[str, str]:
    def version(package: str) -> str:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return "not installed"

    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def gpus() -> list[str]:
    """A line for each GPU, with the kernels that it runs, or one line that says why torch can use none."""
    import torch

    from baton.kernels.hardware import runs_gluon

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a torch built without CUDA raises AssertionError
        return [f"none that torch can use: {error}"]
    lines = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        lines.append(
            f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}, "
            f"CUDA {torch.version.cuda}, Hopper kernels {'on' if runs_gluon(torch.device('cuda', index)) else 'off'}"
        )
    return lines


def network_devices() -> list[str]:
    """The network devices that are up."""
    devices = psutil.net_if_stats().items()
    return [f"{name}, {stats.speed} Mb/s" if stats.speed else name for name, stats in devices if stats.isup]


def rdma_ports(devices: Path = Path("/sys/class/infiniband")) -> list[str]:
    """The RDMA ports, each named as `transfer.interfaces` expects."""

    def read(port: Path, attribute: str) -> str:
        try:
            return (port / attribute).read_text().strip().rpartition(": ")[2]  # a state reads "4: ACTIVE"
        except OSError:
            return f"unknown {attribute}"

    return [
        f"{port.parents[1].name}:{port.name}, {', '.join(read(port, each) for each in ('link_layer', 'state', 'rate'))}"
        for port in sorted(devices.glob("*/ports/*"))
    ]
