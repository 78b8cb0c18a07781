"""Memory of which all of a user's processes on a node share one copy, and that cannot outlive them.

It is an anonymous file, handed over a Unix socket in the abstract namespace. Whoever binds the socket's name fills the
file. The listening socket is handed over too, so the copy can be found for as long as any process holds it. Neither
has a path, and the kernel frees both when the last holder ends, however it ends.
"""

import contextlib
import errno
import logging
import mmap
import os
import re
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

from baton.errors import BatonError

logger = logging.getLogger(__name__)

HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
_NEEDS_HUGE_PAGES = 1 << 30
_RETRY_S = 0.05
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def shared_memory(key: str, size: int, fill: Callable[[mmap.mmap], None]) -> mmap.mmap:
    """The bytes that `key` names, filled by the first process to ask. This process holds them until it ends."""
    address = f"\0baton-{os.getuid()}-{key}"
    while (held := _create(address, size, fill) or _join(address)) is None:
        time.sleep(_RETRY_S)  # the creator is not listening yet, or has just died
    threading.Thread(target=_hand_out, args=held, name="shared-memory", daemon=True).start()
    return _map(held[1], size)


def huge_page_setting() -> str:
    """Whether the kernel gives shared memory huge pages: `never`, `advise`, `always` and so on."""
    with contextlib.suppress(OSError):
        return HUGE_PAGE_SETTING.read_text().partition("[")[2].partition("]")[0]
    return "never"


def _map(file: int, size: int) -> mmap.mmap:
    memory = mmap.mmap(file, size)
    with contextlib.suppress(OSError):  # the kernel has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _huge_bytes() -> int:
    """Of the shared memory that this process has mapped."""
    with contextlib.suppress(OSError):
        return 1024 * sum(map(int, re.findall(r"ShmemPmdMapped: *(\d+)", Path("/proc/self/smaps_rollup").read_text())))
    return 0


def _fill(memory: mmap.mmap, fill: Callable[[mmap.mmap], None]) -> None:
    before = _huge_bytes()
    fill(memory)
    share = (_huge_bytes() - before) / len(memory)
    if share < 0.5 and len(memory) > _NEEDS_HUGE_PAGES:
        logger.warning(
            "only %.0f%% of a table of %.3g GB is in huge pages, which slows look-ups: %s is %s, and should be advise",
            *(100 * share, len(memory) / 1e9, HUGE_PAGE_SETTING, huge_page_setting()),
        )
    else:
        logger.info("%.0f%% of a table of %.3g GB is in huge pages", 100 * share, len(memory) / 1e9)


def _create(address: str, size: int, fill: Callable[[mmap.mmap], None]) -> tuple[socket.socket, int] | None:
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        listener.listen()  # others queue here until the bytes are complete
        file = os.memfd_create("baton-shared")
        on_failure.callback(os.close, file)
        os.ftruncate(file, size)
        _fill(_map(file, size), fill)
        on_failure.pop_all()
    return listener, file


def _join(address: str) -> tuple[socket.socket, int] | None:
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(ConnectionError):
        connection.connect(address)
        if not _is_own_user(connection):
            raise BatonError(f"another user holds the socket @{address[1:]}, through which workers share memory")
        if descriptors := socket.recv_fds(connection, 1, 2)[1]:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            return socket.socket(fileno=descriptors[0]), descriptors[1]
    return None


def _hand_out(listener: socket.socket, file: int) -> None:
    while True:
        with contextlib.suppress(ConnectionError), listener.accept()[0] as connection:
            if _is_own_user(connection):
                socket.send_fds(connection, [b"."], [listener.fileno(), file])


def _is_own_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()
