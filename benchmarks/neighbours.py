"""Runs 32 streams through a router beside one noisy neighbour at a time: python -m benchmarks.neighbours [LOAD...]

It fails if the streams' longest gap grows by 100 ms, or if the router grows by ten times the neighbour's bodies, or by
8 KB for each of its sockets. Each load meets a new router, whose memory no other has used. The process that compiles
grammars, one at a time, is reported beside it.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import psutil

from benchmarks.neighbour_loads import COMPLETIONS, LOADS, Ports, with_grammar
from benchmarks.relay import free_ports, running

STREAMS = 32
ALONE_S = 1.5
MAX_GAP_GROWTH_S = 0.1
MAX_BYTES_PER_BYTE = 10
MAX_BYTES_PER_SOCKET = 8000
TINY = Path(__file__).parents[1] / "tests" / "data" / "deepseek-v4.1-tiny"


class Streams:
    def __init__(self) -> None:
        self._last_event: dict[int, float] = {}
        self._longest_gap = 0.0

    async def read(self, session: aiohttp.ClientSession, number: int) -> None:
        body = {"prompt": [300, number], "max_tokens": 4000, "ignore_eos": True, "stream": True}
        async with session.post(COMPLETIONS, json=body) as response:
            response.raise_for_status()
            async for _ in response.content.iter_any():
                now = time.monotonic()
                self._longest_gap = max(self._longest_gap, now - self._last_event.get(number, now))
                self._last_event[number] = now
        raise RuntimeError("a stream ended before the measurement did")

    async def until_all_run(self) -> None:
        while len(self._last_event) < STREAMS:
            await asyncio.sleep(0.1)

    def take_longest_gap(self) -> float:
        """Since the last call. A gap that is still open counts."""
        longest, self._longest_gap = max(self._longest_gap, time.monotonic() - min(self._last_event.values())), 0.0
        return longest


def reset_peak_memory(router: psutil.Process) -> None:
    for process in router, *router.children(recursive=True):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_memory(*processes: psutil.Process) -> int:
    """The kernel's high-water marks, which miss no peak however short."""
    statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in processes]
    return sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)


def be_neighbour(name: str, ports: Ports, pipe: Connection) -> None:
    """A process of its own, so that sending does not delay the reading of the streams."""
    load = LOADS[name]()
    pipe.send((load.statuses, load.size, load.sockets))
    pipe.recv()
    pipe.send(load.send(ports))


async def warm_up(session: aiohttp.ClientSession, name: str) -> None:
    """The first constrained request starts the process that checks grammars, which no later one pays for."""
    body = with_grammar(1, 1) if name == "grammar" else {"messages": [{"role": "user", "content": "Hello " * 500}]}
    path = COMPLETIONS if name == "grammar" else "/v1/chat/completions"
    async with asyncio.timeout(120):
        while True:
            with suppress(aiohttp.ClientConnectionError):
                async with session.post(path, json=body | {"max_tokens": 2}) as response:
                    if response.status != 503:
                        return response.raise_for_status()
            await asyncio.sleep(0.1)


async def measure(name: str, ports: Ports, router: psutil.Process, neighbour: Connection) -> bool:
    streams = Streams()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{ports.http}") as session, asyncio.TaskGroup() as tasks:
        allowed_statuses, size, sockets = await asyncio.to_thread(neighbour.recv)
        await warm_up(session, name)
        readers = [tasks.create_task(streams.read(session, number)) for number in range(STREAMS)]
        await streams.until_all_run()
        streams.take_longest_gap()
        await asyncio.sleep(ALONE_S)
        reset_peak_memory(router)
        gap_alone, memory_alone, began = streams.take_longest_gap(), peak_memory(router), time.monotonic()
        children_alone = peak_memory(*router.children())
        neighbour.send("go")
        statuses = await asyncio.to_thread(neighbour.recv)
        took_s = time.monotonic() - began
        await asyncio.sleep(0.5)  # for the router to free what the neighbour left
        gap, growth = streams.take_longest_gap(), peak_memory(router) - memory_alone
        children_growth = peak_memory(*router.children()) - children_alone
        for reader in readers:
            reader.cancel()
    checks = {
        "status": statuses <= allowed_statuses,
        "gap": gap - gap_alone < MAX_GAP_GROWTH_S,
        "memory": growth < MAX_BYTES_PER_BYTE * size + MAX_BYTES_PER_SOCKET * sockets,
    }
    sent = f"{sockets} sockets" if sockets else f"{size / 1e6:.1f} MB"
    share = f"{growth / sockets / 1e3:.1f} KB each" if sockets else f"{growth / size:.1f}x"
    missed = " ".join(check for check, passed in checks.items() if not passed)
    print(
        f"{name:13} {sent:>12} -> {'/'.join(sorted(map(str, statuses))):7} in {took_s:4.1f} s;",
        f"longest gap {gap_alone * 1e3:3.0f} -> {gap * 1e3:4.0f} ms; grew {growth / 1e6:5.1f} MB ({share})",
        f"and its grammar compiler {children_growth / 1e6:.1f} MB" if children_growth else "",
        f"MISSED: {missed}" if missed else "",
        flush=True,
    )
    return not missed


def run(name: str, model: Path, real_worker: bool) -> bool:
    *listening, mock_port = free_ports(4)
    ports, baton = Ports(*listening), (sys.executable, "-m", "baton")
    link = f"--set=router.worker_port={ports.workers}"
    if real_worker:
        worker = *baton, "decode", model, link, "--set=decode.threads=1"
    else:
        config = json.loads((model / "config.json").read_text())
        vocab_size = config.get("text_config", config)["vocab_size"]
        worker = sys.executable, "-m", "benchmarks.mock_workers", f"--vocab-size={vocab_size}", ports.workers, mock_port
    ours, theirs = multiprocessing.Pipe()
    neighbour = multiprocessing.get_context("fork").Process(
        target=be_neighbour, args=(name, ports, theirs), daemon=True
    )
    neighbour.start()
    theirs.close()
    command = *baton, "router", model, link, f"--port={ports.http}", f"--grpc-port={ports.grpc}"
    with running(*worker), running(*command) as router:
        return asyncio.run(measure(name, ports, router, ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"by default all of: {', '.join(LOADS)}")
    parser.add_argument("--model", type=Path, default=TINY, help="a folder, for its tokenizer and chat format")
    parser.add_argument("--real-worker", action="store_true", help="run the model, in place of a mock worker")
    arguments = parser.parse_args()
    if unknown := set(arguments.loads) - set(LOADS):
        parser.error(f"there is no load named {', '.join(sorted(unknown))}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = [run(name, arguments.model, arguments.real_worker) for name in arguments.loads or LOADS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
