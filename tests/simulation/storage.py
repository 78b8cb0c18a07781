"""The real tiers, in real memory and a real folder, with threads that run on simulated time."""

import errno
import os
from concurrent.futures import Future
from itertools import count

from baton.kv_transfer.tiers.disk import DiskTier, open_folder
from baton.kv_transfer.tiers.host import HostTier
from baton.kv_transfer.tiers.threads import run_into
from baton.kv_transfer.tiers.tier import Threads
from baton.worker.tiers import Stores

_NAMESPACE = bytes(16)


class Storage:
    """One worker's."""

    def __init__(self, world, node):
        self.hung_until = self.full_until = 0.0
        self._world, self._node, settings = world, node, world.config.cache
        host = disk = None
        if settings.host_gb:
            host = HostTier(node.id, world.spec, int(settings.host_gb * 1e9), self._threads(lambda: 0.0))
        if settings.disk_path:
            threads = self._threads(lambda: self.hung_until)
            disk = DiskTier(open_folder(settings), world.spec, _NAMESPACE, settings, threads)
            disk._store = self._unless_full(disk._store)
            disk.open()
        self.stores = Stores(host, disk)

    def damage(self):
        """Flip a bit of a row that the model reads, or spoil a whole file."""
        random = self._world.random
        packs = [pack for tier in self.stores if tier for pack in tier._packs.values() if pack.hashes]
        for pack in random.sample(packs, min(len(packs), 20)):
            if not isinstance(pack.content, str):
                pack.content[-1, 0] ^= 1
            elif os.path.exists(pack.content) and (size := os.path.getsize(pack.content)) > 1024:
                with open(pack.content, "rb") as file:
                    data = bytearray(file.read())
                data[-1024] ^= 1
                modified = os.stat(pack.content).st_mtime
                with open(pack.content, "wb") as file:
                    file.write(random.choice((data, data, data[: size // 2], bytes(size))))
                os.utime(pack.content, (modified, modified))

    def _unless_full(self, store):
        def store_or_fail(*arguments):
            if self._world.timeline.now < self.full_until:
                raise OSError(errno.ENOSPC, "No space left on device")
            store(*arguments)

        return store_or_fail

    def _threads(self, hung_until):
        timeline, random, keeper_free_at = self._world.timeline, self._world.random, 0.0

        def submit(job, not_before=0.0):
            future, due = Future(), max(timeline.now, not_before, hung_until()) + random.expovariate(1 / 0.001)
            self._node.on_device(due, lambda: run_into(job, future))
            return future, due

        def keeper(job):
            nonlocal keeper_free_at
            future, keeper_free_at = submit(job, keeper_free_at)
            return future

        return Threads(keeper, lambda job: submit(job)[0], lambda: 1e9 + timeline.now)


def numbered_names():
    """In place of random ones, whose order would differ when a seed is replayed."""
    numbers = count()
    return lambda size: f"{next(numbers):0{2 * size}x}"
