"""Times restores from host memory and disk at the client, and what saving costs: python -m benchmarks.tiers

Two clusters of one worker share the device and take turns: one with both tiers, and one with none. Their pools hold one
long prompt, so each evicts the one before.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from benchmarks.serving import FREE_PORTS
from benchmarks.slices import write_config
from benchmarks.v41_slice import slice_config

PROMPTS = 4
CLIENTS, REQUESTS, REPLY = 6, 18, 16  # of a round, whose prompts are an eighth of a long one
ROUNDS = 2


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, vocabulary: int) -> None:
        self._session, self._url, self._ids, self._random = session, url, range(10, vocabulary), random.Random(0)

    def request(self, length: int, reply: int = 1) -> str:
        prompt = self._random.choices(self._ids, k=length)
        return json.dumps({"prompt": prompt, "max_tokens": reply, "temperature": 0, "ignore_eos": True})

    async def send(self, body: str) -> tuple[float, int]:
        """The seconds until the answer, and the tokens restored."""
        sent = time.perf_counter()
        async with self._session.post(f"{self._url}/v1/completions", data=body) as response:
            answer = await response.json()
        return time.perf_counter() - sent, answer["baton"]["restored_tokens"]

    async def tiers(self) -> dict[str, dict]:
        await asyncio.sleep(0.2)  # for the worker's writes and its report
        async with self._session.get(f"{self._url}/v1/cluster") as response:
            return (await response.json())["workers"][0]["tiers"]

    async def restore(self, bodies: list[str], tier: str, length: int, prefill_s: float, remark: str = "") -> None:
        before, seconds, restored = await self.tiers(), [], []
        for body in bodies:
            took, tokens = await self.send(body)
            seconds.append(took)
            restored.append(tokens)
            after = await self.tiers()
        read = {name: after[name]["read_bytes"] - before[name]["read_bytes"] for name in after}
        print(
            f"from {tier}{remark}: {median(seconds) * 1e3:.1f} ms, {prefill_s / median(seconds):.1f}× sooner "
            f"({', '.join(f'{each * 1e3:.0f}' for each in seconds)} ms); {min(restored) / length:.1%} restored, "
            f"{read[tier] / max(1, sum(read.values())):.0%} of it from there",
            flush=True,
        )

    async def round(self, length: int) -> float:
        """The seconds that it takes."""
        bodies = [self.request(length, REPLY) for _ in range(REQUESTS)]

        async def keep_sending() -> None:
            while bodies:
                await self.send(bodies.pop())

        began = time.perf_counter()
        await asyncio.gather(*(keep_sending() for _ in range(CLIENTS)))
        return time.perf_counter() - began


def drop_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(urls: list[str], folder: Path, length: int, vocabulary: int) -> None:
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, raise_for_status=True) as session:
        tiered, plain = clients = [Client(session, url, vocabulary) for url in urls]
        bodies = [tiered.request(length) for _ in range(PROMPTS)]
        prefill_s = median([(await tiered.send(body))[0] for body in bodies])
        print(f"first token of {length:,} by prefill: {prefill_s * 1e3:.0f} ms", flush=True)
        await tiered.restore(bodies, "host", length, prefill_s)
        await plain.send(plain.request(length // 8, REPLY))
        rounds: dict[Client, list[float]] = {tiered: [], plain: []}
        for number in range(ROUNDS):  # these also push the long prompts out of host memory
            for client in clients[:: (-1) ** number]:
                rounds[client].append(await client.round(length // 8))
        written = [f"{each['written_bytes'] / 1e6:.0f} MB to {name}" for name, each in (await tiered.tiers()).items()]
        print(
            f"saving costs {1 - sum(rounds[plain]) / sum(rounds[tiered]):.1%} of throughput; rounds took "
            + " against ".join(", ".join(f"{each:.3f}" for each in seconds) for seconds in rounds.values())
            + f" s; wrote {' and '.join(written)}",
            flush=True,
        )
        await tiered.restore(bodies[::2], "disk", length, prefill_s, ", in the page cache")
        drop_page_cache(folder)
        await tiered.restore(bodies[1::2], "disk", length, prefill_s, ", not in the page cache")
        print("failures:", {name: each["failures"] for name, each in (await tiered.tiers()).items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a checkpoint's folder; by default the V4.1 slice")
    parser.add_argument("--tokens", type=int, default=65536, help="of a long prompt")
    parser.add_argument("--host-gb", type=float, default=0.28, help="enough for the long prompts, and little more")
    parser.add_argument("--disk", type=Path, help="where the disk tier's folder is made")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=arguments.disk)))
        write_config(folder, slice_config())
        settings = [
            f"model.name={arguments.model or folder}",
            "speculation.method=none",
            *FREE_PORTS,
            "log.level=error",
        ]
        settings += ["prefill.workers=0", "decode.max_running=8", f"decode.cache_tokens={arguments.tokens * 65 // 64}"]
        settings += [] if arguments.model else ["model.weights=random", "decode.memory_fraction=0.47"]
        tiers = [f"cache.host_gb={arguments.host_gb}", f"cache.disk_path={folder}"], ["cache.host_gb=0"]
        starters = stack.enter_context(ThreadPoolExecutor())  # a process ends with the thread that started it
        clusters = [stack.enter_context(LocalCluster(load_config(overrides=settings + each))) for each in tiers]
        began = time.perf_counter()
        list(starters.map(LocalCluster.start, clusters))
        print(f"ready in {time.perf_counter() - began:.0f} s", flush=True)
        asyncio.run(
            measure([each.url for each in clusters], folder, arguments.tokens, 500 if arguments.model else 100_000)
        )


if __name__ == "__main__":
    main()
