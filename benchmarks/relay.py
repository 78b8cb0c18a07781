"""Streams through a router from mock workers, and counts its CPU time: python -m benchmarks.relay MODEL

MODEL gives Baton's router a tokenizer. With --sglang, sglang-router is measured on the same workers.
"""

import argparse
import asyncio
import multiprocessing
import random
import resource
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import aiohttp
import psutil

from baton.cluster.ports import reserve_port
from benchmarks.mock_workers import STEP_S, VOCAB_SIZE

WORKERS = 4
REPLY = 200
LONG_PROMPT = 32_768
LONG_PROMPTS = 40
EVENT_BYTES = 200  # about those of Baton's
_reservations: list[socket.socket] = []


class Endpoint(NamedTuple):
    url: str
    body: Callable[[list[int], int], dict[str, Any]]
    takes_ids: bool = True


def baton_body(prompt: list[int], tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "stream": True}


def chat_endpoint(url: str, api: str) -> Endpoint:
    """A chat with a tool, so that each token passes through the reply parser."""
    question, schema = [{"role": "user", "content": "Go."}], {"type": "object"}
    path, limit, fields = {
        "chat": ("chat/completions", "max_tokens", {"messages": question, "tools": [{"function": {"name": "f"}}]}),
        "messages": (
            "messages",
            "max_tokens",
            {"messages": question, "tools": [{"name": "f", "input_schema": schema}]},
        ),
        "responses": ("responses", "max_output_tokens", {"input": question, "tools": [{"name": "f"}]}),
    }[api]
    return Endpoint(f"{url}/v1/{path}", lambda _, tokens: fields | {limit: tokens, "stream": True}, takes_ids=False)


def sglang_body(prompt: list[int], tokens: int) -> dict[str, Any]:
    return {"input_ids": prompt, "sampling_params": {"max_new_tokens": tokens}, "stream": True}


async def count_events(session: aiohttp.ClientSession, endpoint: Endpoint, length: int, tokens: int) -> int:
    prompt = random.choices(range(VOCAB_SIZE), k=length)
    async with session.post(endpoint.url, json=endpoint.body(prompt, tokens)) as response:
        response.raise_for_status()
        return (await response.read()).count(b"data: {")


async def measure(name: str, endpoint: Endpoint, router: psutil.Process, streams: int, reply: int) -> None:
    def cpu_s() -> float:
        return sum(router.cpu_times()[:2])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        deadline = time.monotonic() + 120
        while True:
            with suppress(aiohttp.ClientError):
                await count_events(session, endpoint, 16, 2)
                break
            if time.monotonic() > deadline:
                sys.exit(f"{name} did not start")
            await asyncio.sleep(0.5)
        await asyncio.sleep(2)  # for the other workers to join
        began, began_at = cpu_s(), time.monotonic()
        events = sum(await asyncio.gather(*(count_events(session, endpoint, 16, reply) for _ in range(streams))))
        relayed, wall_s = cpu_s(), time.monotonic() - began_at
        # A router that falls behind may put several tokens in an event, so events are the fairer count.
        per_core = f"{streams * reply / (relayed - began):,.0f} tokens in {events / (relayed - began):,.0f} events"
        print(
            f"{name}: {per_core} for each second of CPU; {streams * reply / wall_s:,.0f} tokens a second by the clock"
        )
        if endpoint.takes_ids:
            for _ in range(LONG_PROMPTS):
                await count_events(session, endpoint, LONG_PROMPT, 1)
            each_ms = (cpu_s() - relayed) / LONG_PROMPTS * 1e3
            print(f"{name}: {each_ms:.1f} ms of CPU for a prompt of {LONG_PROMPT:,} ids")
        print(f"{name}: {router.memory_info().rss / 1e6:.0f} MB resident")


def read_all(address: tuple[str, int], streams: int) -> None:
    selector = selectors.DefaultSelector()
    for _ in range(streams):
        selector.register(socket.create_connection(address), selectors.EVENT_READ)
    while all(key.fileobj.recv(1 << 16) for key, _ in selector.select()):
        pass


def measure_sends(streams: int) -> None:
    """What no router can beat: the same events at the same pace, with nothing done but the system call."""
    with ExitStack() as held:
        listener = held.enter_context(socket.create_server(("127.0.0.1", 0), backlog=streams))
        multiprocessing.get_context("spawn").Process(target=read_all, args=(listener.getsockname(), streams)).start()
        clients = [held.enter_context(listener.accept()[0]) for _ in range(streams)]
        for client in clients:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        event, began = bytes(EVENT_BYTES), time.process_time()
        for frame in range(REPLY * WORKERS):
            for client in clients[frame % WORKERS :: WORKERS]:
                client.sendall(event)
            time.sleep(STEP_S / WORKERS)
        print(f"sends alone: {streams * REPLY / (time.process_time() - began):,.0f} events for each second of CPU")


@contextmanager
def running(*command: object) -> Iterator[psutil.Process]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def free_ports(count: int) -> list[int]:
    """They stay reserved until this process ends."""
    _reservations.extend(reserve_port("127.0.0.1") for _ in range(count))
    return [each.getsockname()[1] for each in _reservations[-count:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sglang", metavar="PYTHON", help="an interpreter that has sglang-router")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--reply", type=int, default=REPLY, help="tokens; longer ones dilute the cost of connecting")
    parser.add_argument("--api", choices=["chat", "messages", "responses"], help="in place of completions")
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each stream is a socket
    port, link_port, sglang_port, metrics_port, *worker_ports = free_ports(4 + WORKERS)
    with running(sys.executable, "-m", "benchmarks.mock_workers", link_port, *worker_ports):
        options = f"--port={port}", "--grpc-port=0", f"--set=router.worker_port={link_port}"
        with running(sys.executable, "-m", "baton", "router", arguments.model, *options) as router:
            url = f"http://127.0.0.1:{port}"
            endpoint = (
                chat_endpoint(url, arguments.api) if arguments.api else Endpoint(f"{url}/v1/completions", baton_body)
            )
            asyncio.run(measure("baton", endpoint, router, arguments.streams, arguments.reply))
        if arguments.sglang:
            command = [
                arguments.sglang,
                "-m",
                "sglang_router.launch_router",
                "--policy=cache_aware",
                "--log-level=error",
            ]
            command += ["--host=127.0.0.1", f"--port={sglang_port}"]
            command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
            with running(*command, "--worker-urls", *(f"http://127.0.0.1:{each}" for each in worker_ports)) as router:
                endpoint = Endpoint(f"http://127.0.0.1:{sglang_port}/generate", sglang_body)
                asyncio.run(measure("sglang-router", endpoint, router, arguments.streams, arguments.reply))
    measure_sends(arguments.streams)


if __name__ == "__main__":
    main()
