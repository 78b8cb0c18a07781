"""Times changes of role under streams, and the pause that those feel: python -m benchmarks.role_change MODEL"""

import argparse
import asyncio
import random
import time
from itertools import pairwise

import aiohttp

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from benchmarks.serving import FREE_PORTS

TRIALS = 5


async def stream(session: aiohttp.ClientSession, prompt: list[int], arrivals: list[float]) -> None:
    body = {"prompt": prompt, "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True, "stream": True}
    async with session.post("/v1/completions", json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())


async def set_role(session: aiohttp.ClientSession, worker: str, role: str) -> float:
    began = time.perf_counter()
    async with session.post(f"/v1/cluster/workers/{worker}/role", json={"role": role}):
        return time.perf_counter() - began


async def measure(url: str, streams: int, prompt_tokens: int) -> None:
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for _ in range(TRIALS):
            arrivals: list[list[float]] = [[] for _ in range(streams)]
            prompts = (random.choices(range(3, 500), k=prompt_tokens) for _ in arrivals)
            tasks = [asyncio.create_task(stream(session, *each)) for each in zip(prompts, arrivals, strict=True)]
            while min(map(len, arrivals)) < 8:
                await asyncio.sleep(0.01)
            async with session.get("/v1/cluster") as response:
                busiest = max((await response.json())["workers"], key=lambda each: each["requests"])
            before = [len(each) for each in arrivals]
            to_prefill = await set_role(session, busiest["id"], "prefill")
            while min(len(each) - count for each, count in zip(arrivals, before, strict=True)) < 8:
                await asyncio.sleep(0.01)
            gaps = [b - a for each, count in zip(arrivals, before, strict=True) for a, b in pairwise(each[count - 1 :])]
            to_decode = await set_role(session, busiest["id"], "decode")
            print(
                f"to prefill in {to_prefill * 1e3:.0f} ms, pausing {busiest['requests']} streams for at most "
                f"{max(gaps) * 1e3:.0f} ms; back in {to_decode * 1e3:.0f} ms"
            )
            for task in tasks:
                task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    arguments = parser.parse_args()
    settings = [f"model.name={arguments.model}", "prefill.workers=0", "decode.workers=2", "log.level=error"]
    with LocalCluster(load_config(overrides=[*settings, *FREE_PORTS])) as cluster:
        cluster.start()
        asyncio.run(measure(cluster.url, arguments.streams, arguments.prompt_tokens))


if __name__ == "__main__":
    main()
