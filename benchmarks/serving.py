"""Serves the V4.1 slice with a worker of each role, and times it at the client: python -m benchmarks.serving"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from benchmarks.v41_slice import DECODE_STEP_BYTES, write_slice

CONTEXT = 8192
FREE_PORTS = ["router.port=0", "router.grpc_port=0", "router.worker_port=0"]


class Load:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(10, 100_000), k=length)

    async def arrivals(self, prompt: list[int], tokens: int, route: str) -> list[float]:
        """When the request was sent, and then when each token came."""
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
        body = json.dumps({"prompt": prompt} | options)
        times = [time.perf_counter()]
        async with self._session.post("/v1/completions", data=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    times += [time.perf_counter()] * len(chunk["choices"][0]["token_ids"])
        if chunk["baton"]["route"] != route:
            raise RuntimeError(f"expected the {route} route: {chunk['baton']}")
        return times

    async def first_token_seconds(self, prompt: list[int]) -> float:
        sent, first = await self.arrivals(prompt, 1, "remote")
        return first - sent

    async def step_seconds(self, prompts: list[list[int]], tokens: int = 256) -> float:
        """The mean time between tokens while all the prompts, which the decode worker has cached, are decoding."""
        streams = await asyncio.gather(*(self.arrivals(prompt, tokens, "local") for prompt in prompts))
        start, stop = max(times[8] for times in streams), min(times[-8] for times in streams)
        return (stop - start) * len(prompts) / sum(start < when <= stop for times in streams for when in times)


async def prefill(load: Load, bandwidth: float) -> None:
    seconds = statistics.median([await load.first_token_seconds(load.prompt(CONTEXT)) for _ in range(7)])
    print(f"prefill at 8k: {CONTEXT / seconds:,.0f} tokens/s ({seconds * 1e3:.0f} ms to the first token)")


async def decode(load: Load, bandwidth: float) -> None:
    prompts = [load.prompt(CONTEXT) for _ in range(max(DECODE_STEP_BYTES))]
    await asyncio.gather(*map(load.first_token_seconds, prompts))
    for batch, size in DECODE_STEP_BYTES.items():
        step, floor = await load.step_seconds(prompts[:batch]), size / bandwidth
        print(
            f"decode at 8k, batch {batch}: {step * 1e3:.2f} ms, {step / floor:.2f}× the floor of {floor * 1e3:.2f} ms"
        )


async def long(load: Load, bandwidth: float) -> None:
    steps = []
    for length in (CONTEXT, 1_000_000):
        prompt = load.prompt(length)
        seconds = await load.first_token_seconds(prompt)
        steps.append(await load.step_seconds([prompt]))
    print(
        f"1M tokens: {seconds:.1f} s to the first token; decode {steps[1] * 1e3:.2f} ms, {steps[1] / steps[0]:.2f}× 8k"
    )


PARTS = {part.__name__: part for part in (prefill, decode, long)}


def describe_card() -> tuple[str, float]:
    """Its name and read bandwidth, measured in another process, which then leaves the card to the workers."""
    script = "from benchmarks.kernels.timing import *; print(read_bandwidth(), torch.cuda.get_device_name())"
    bandwidth, name = subprocess.check_output([sys.executable, "-c", script], text=True).strip().split(maxsplit=1)
    return name, float(bandwidth)


async def measure(url: str, parts: list[str], bandwidth: float) -> None:
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, headers=headers, timeout=timeout) as session:
        load = Load(session)
        for part in parts:
            await PARTS[part](load, bandwidth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments = parser.parse_args()
    card, bandwidth = describe_card()
    print(f"{card}, reading {bandwidth / 1e12:.2f} TB/s; random weights; {' '.join(arguments.settings) or 'defaults'}")
    with tempfile.TemporaryDirectory() as folder:
        write_slice(Path(folder))
        settings = [f"model.name={folder}", "model.weights=random", *FREE_PORTS, *arguments.settings]
        with LocalCluster(load_config(overrides=settings)) as cluster:
            started = time.perf_counter()
            cluster.start()
            print(f"ready in {time.perf_counter() - started:.0f} s")
            asyncio.run(measure(cluster.url, arguments.parts, bandwidth))


if __name__ == "__main__":
    main()
