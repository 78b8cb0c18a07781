"""Times a disk tier that holds many blocks: python -m benchmarks.large_folder --blocks 1000000

The blocks are 64 bytes each, so this times the bookkeeping and the file system, and not the bandwidth.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from statistics import median

import numpy as np
import psutil
from xxhash import xxh3_128_digest

from baton.cache.spec import CacheSpec, Field, Group
from baton.config.schema import CacheConfig
from baton.kv_transfer.tiers.disk import DiskTier, open_folder
from baton.kv_transfer.tiers.threads import start_threads
from baton.router.index import PrefixIndex

SPEC = CacheSpec(8, (Group("history", "history", (Field("rows", (8,), "uint8"),)),))
PROMPT_BLOCKS = 512
HOURS = 48  # over which the files were written


def make_tier(settings: CacheConfig, clock: Callable[[], float] = time.time) -> DiskTier:
    return DiskTier(open_folder(settings), SPEC, bytes(16), settings, start_threads("disk")._replace(clock=clock))


def write(tier: DiskTier, hashes: list[bytes]) -> Future[int]:
    return tier.write("history", hashes, np.ones((len(hashes), 64), np.uint8), [True] * len(hashes))


def hashes_of(file: int, count: int) -> list[bytes]:
    return [xxh3_128_digest(b"%d %d" % (file, number)) for number in range(count)]


def fill(folder: str, files: int, per_file: int) -> None:
    now = time.time() - HOURS * 3600
    tier = make_tier(CacheConfig(disk_path=folder), lambda: now)
    for number in range(files):
        now += HOURS * 3600 / files
        write(tier, hashes_of(number, per_file)).result()


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def longest_pause(job: Future[None]) -> float:
    """Of this thread, which stands for the engine's, while the tier's works."""
    pauses = [0.0]
    while not job.done():
        pauses.append(timed(partial(time.sleep, 0.001)))
    job.result()
    return max(pauses)


def measure(folder: str, files: int, per_file: int) -> None:
    resident, began = psutil.Process().memory_info().rss, time.perf_counter()
    tier = make_tier(CacheConfig(disk_path=folder))
    pause_s = longest_pause(tier.open())
    print(
        f"start-up: {time.perf_counter() - began:.2f} s, pausing the engine's thread for at most {pause_s * 1e3:.0f} ms"
    )
    status = tier.status()
    print(
        f"{status.blocks:,} blocks in {files:,} files; {(psutil.Process().memory_info().rss - resident) / 1e6:.0f} MB"
    )

    draw = random.Random(0)
    prompts = [
        [
            name
            for number in draw.sample(range(files), PROMPT_BLOCKS // per_file)
            for name in hashes_of(number, per_file)
        ]
        for _ in range(50)
    ]
    rows = np.empty((len(prompts[0]), 64), np.uint8)
    look_up_s = median(timed(lambda each=each: sum(tier.has("history", each))) for each in prompts)
    read_s = median(timed(lambda each=each: tier.read("history", each, rows).result()) for each in prompts)
    print(f"{len(rows)} blocks: {look_up_s * 1e3:.2f} ms to look up, {read_s * 1e3:.2f} ms to read and verify")

    tier.capacity = status.used_bytes
    writes = [timed(lambda n=n: write(tier, hashes_of(files + n, per_file)).result()) for n in range(500)]
    assert tier.status().blocks == status.blocks
    print(f"a write that evicts: {median(writes) * 1e3:.2f} ms, and {max(writes) * 1e3:.1f} ms at worst")

    index = PrefixIndex()
    index.add("worker")
    index.share_tier(tier.store, ["worker"])
    tier._report()
    print(f"a router indexes it in {timed(lambda: list(map(index.apply_to_tier, tier.events))):.2f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=100_000)
    parser.add_argument("--per-file", type=int, default=16)
    arguments = parser.parse_args()
    sys.setswitchinterval(2e-4)  # as in a worker
    files = arguments.blocks // arguments.per_file
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):  # so that the writer's index does not count as the reader's memory
            fill(folder, files, arguments.per_file)
            os._exit(0)
        os.waitpid(child, 0)
        measure(folder, files, arguments.per_file)


if __name__ == "__main__":
    main()
