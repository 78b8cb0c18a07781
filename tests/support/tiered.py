"""In-process clusters with small pools, for tests of tiers and roles."""

import asyncio
import random
from pathlib import Path

import torch

from baton.config.load import load_config
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.families import EXACT
from tests.support.in_process import SMALL, InProcessCluster


class Model:
    """Its clusters restore whatever they can, since a model this small may compute faster than a busy disk reads."""

    def __init__(self, folder, *settings):
        pools = "prefill.cache_tokens=1024", "decode.cache_tokens=1024", "prefill.max_running=4", "decode.max_running=4"
        self.folder, self.settings = folder, [f"model.name={folder}", *EXACT, *SMALL, *pools, *settings]
        config = load_config(overrides=self.settings)
        self.loaded = load_model(config.model, config.speculation)
        self.spec = self.loaded.model.cache_spec

    def cluster(self, *settings, disk=None, weighs_speed=False):
        settings += (f"cache.disk_path={disk}", "cache.host_gb=0") if disk else ()
        cluster = Cluster(self.loaded, load_config(overrides=[*self.settings, "prefill.workers=0", *settings]))
        for worker in () if weighs_speed else cluster.workers.values():
            worker.restores._compute_s = lambda start, match: float("inf")
        return cluster

    def assert_right(self, request):
        """As on a cluster that has never seen a prompt."""
        with self.cluster("cache.host_gb=0") as cold:
            expected = cold.ask(request.generation.prompt, request.generation.sampling.max_tokens)
        assert request.reply == expected.reply
        served, right = (torch.tensor([step.top_values for step in one.unread.logprobs]) for one in (request, expected))
        assert (served - right).abs().max() <= 1e-4


class Cluster(InProcessCluster):
    def send(self, prompt, reply=3, salt=""):
        return self.submit(prompt, Sampling(max_tokens=reply, top_logprobs=4), salt)

    def finish(self, *requests):
        self.run_until(lambda: all("ended" in each.times for each in requests))
        assert not any(each.error for each in requests)
        self.assert_nothing_held()

    def ask(self, prompt, reply=3, salt=""):
        self.finish(request := self.send(prompt, reply, salt))
        return request

    def evict(self):
        """Empty the pools by filling them, a few blocks at a time, as other requests' steps would."""
        for worker in self.workers.values():
            for pool in worker.cache.pools.values():
                taken = []
                while pool.available:
                    self._finish_saving()
                    taken += [pool.allocate() for _ in range(min(pool.available, 16))]
                for block in taken:
                    pool.unpin(block)
        self.tick()

    def _finish_saving(self):
        """However slow the disk is."""
        self.tick()
        writers = [writer for worker in self.workers.values() for writer in worker.tiers._writers.values()]
        self.run_until(lambda: not any(writer.has_work for writer in writers))

    def tier(self, name, worker="decode-0"):
        return getattr(self.workers[worker].tiers, f"_{name}")

    def failures(self, name):
        return self.tier(name).status().failures

    def order(self, coroutine):
        """Run one of the router's `admin` methods while the workers work."""

        async def run():
            task = asyncio.ensure_future(coroutine)
            while not task.done():
                self.tick()
                await asyncio.sleep(0)
            return task.result()

        return asyncio.run(run())


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 500), k=count)


def packs(folder):
    return sorted(Path(folder).rglob("*.kv"), key=lambda path: path.stat().st_mtime_ns)
