"""How much of the host's memory this process may take."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from baton.errors import ConfigError

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which is unnamed in cgroup v2: the file of the limit, and what memory.stat counts that cannot be freed.
_ACCOUNTS = {"": ("memory.max", "anon", "shmem"), "memory": ("memory.limit_in_bytes", "total_rss", "total_shmem")}


def host_bytes() -> int:
    """The machine's memory, or the container's if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_host_bytes() -> int:
    """What this process could still take, on the machine and within its container. The page cache counts as free."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])


def check_host_caches(host_gb: float | None, workers: int = 1) -> str:
    """A cache's pages are touched only as it fills, so too large a one would get its worker killed hours later."""
    room = free_host_bytes() / 1e9
    if host_gb and host_gb * workers > room:
        wanted = f"{host_gb:g}" + (f" for each of {workers} workers" if workers > 1 else "")
        raise ConfigError(f"cache.host_gb is {wanted}, and this machine or container has {room:.3g} GB to give")
    return f"{room:.3g} GB free"


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit on this process, with the bytes used of it. systemd, Slurm and pods set them on parent cgroups."""
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", _read(_OWN_CGROUPS), re.MULTILINE):
        limit_file, *held = _ACCOUNTS[controller]
        for folder in (_CGROUPS / controller / each for each in (path, *Path(path).parents)):
            if (limit := _read(folder / limit_file).strip()).isdigit():
                used = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
                yield int(limit), sum(int(used.get(key, 0)) for key in held)


def _read(path: Path) -> str:
    with suppress(OSError):  # a container sees only its own cgroup, and a sandbox may keep no account
        return path.read_text()
    return ""
