"""What this machine offers a worker."""

import platform
from importlib import metadata

import psutil

from baton.kv_transfer import rdma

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


def first_network_device() -> str | None:
    return next((name for name, stats in psutil.net_if_stats().items() if stats.isup and name != "lo"), None)


def rdma_ports() -> list[str]:
    def describe(port: rdma.Port) -> str:
        facts = ", ".join([port.name, *map(port.read, ("link_layer", "state", "rate"))])
        return f"{facts}; it {obstacle}" if (obstacle := port.obstacle()) else facts

    return list(map(describe, rdma.ports()))


def memory() -> list[str]:
    from baton.models.layers.shared_memory import huge_page_setting

    lockable = rdma.lockable_bytes()
    return [
        f"RDMA may lock {'any amount' if lockable is None else f'{lockable >> 20} MiB'}",
        f"huge pages for shared tables: {huge_page_setting()}",
    ]
