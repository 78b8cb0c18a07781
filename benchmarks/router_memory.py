"""Weighs a real router with a full index and long prompts under way: python -m benchmarks.router_memory MODEL

MODEL gives it a tokenizer. The workers are sockets that introduce themselves and then never answer.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import psutil
import zmq

from benchmarks.relay import baton_body, free_ports, running
from benchmarks.router import PROMPT_TOKENS, UNDER_WAY, VOCAB_SIZE, Fleet


async def wait_for(session: aiohttp.ClientSession, condition: Callable[[list[dict[str, Any]]], bool]) -> None:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        try:
            async with session.get("/v1/cluster") as response:
                if condition((await response.json())["workers"]):
                    return
        except aiohttp.ClientConnectionError:
            pass
        await asyncio.sleep(0.02)
    sys.exit("the router did not take all the workers and requests")


async def weigh(router: psutil.Process, port: int, link_port: int, fleet: Fleet, requests: int) -> None:
    def show(state: str) -> None:
        print(f"{state}: {router.memory_info().rss / 1e6:.0f} MB resident")

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout) as session:
        await wait_for(session, lambda workers: True)
        show("idle")
        links, streams = [], []
        for frame in fleet.introductions():
            links.append(link := zmq.Context.instance().socket(zmq.DEALER))
            link.connect(f"tcp://127.0.0.1:{link_port}")
            link.send(frame)
        await wait_for(session, lambda workers: len(workers) == len(links))
        show(f"{len(links)} workers, indexed")
        for _ in range(requests):
            body = baton_body(random.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS), 500)
            streams.append(asyncio.ensure_future(session.post("/v1/completions", json=body)))
            await wait_for(session, lambda workers: sum(each["requests"] for each in workers) == len(streams))
        show(f"with {requests} prompts of {PROMPT_TOKENS:,} tokens under way")
        for stream in streams:
            stream.cancel()
        for link in links:
            link.close(linger=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=1_000_000, help="distinct ones; each is on two workers")
    parser.add_argument("--requests", type=int, default=UNDER_WAY)
    arguments = parser.parse_args()
    port, link_port = free_ports(2)
    options = f"--port={port}", "--grpc-port=0", f"--set=router.worker_port={link_port}"
    with running(sys.executable, "-m", "baton", "router", arguments.model, *options) as router:
        asyncio.run(weigh(router, port, link_port, Fleet(arguments.workers, arguments.blocks), arguments.requests))


if __name__ == "__main__":
    main()
