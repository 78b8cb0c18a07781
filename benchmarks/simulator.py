"""Sets the simulator's predictions beside a real cluster's figures: python -m benchmarks.simulator

On a GPU, one worker serves the V4.1 slice. On a CPU, a worker of each role serves a small model on one thread.
Weights are random. Steps, link and front end are timed beforehand, and not in the compared runs.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from msgspec.structs import replace

from baton.bench.prompts import Prompts
from baton.bench.replay import Bodies, Replay
from baton.bench.server import Server
from baton.bench.simulation.cluster import Simulator
from baton.bench.simulation.costs import StepTimes, read_costs
from baton.bench.summary import Summary, Targets, summarise
from baton.bench.synthetic import Conversations, converse
from baton.bench.workload import Workload
from baton.cluster.local import LocalCluster
from baton.cluster.plan import count_gpus
from baton.cluster.router_query import ask_about_cluster
from baton.config.load import load_config, override
from benchmarks.serving import FREE_PORTS
from benchmarks.slices import write_config

TOLERANCE = 0.2
VOCAB_SIZE = 8192  # prompts stay below it
COMMON = ["model.weights=random", "speculation.method=none", "policy.type=threshold"]


class Case(NamedTuple):
    name: str
    model: Callable[[], dict[str, Any]]
    settings: list[str]
    measure_options: list[str]
    steady: Conversations
    burst: Conversations


def v41_slice() -> dict[str, Any]:
    from benchmarks.v41_slice import slice_config  # which imports torch

    return slice_config()


def small_llama() -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 384,
        "intermediate_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "eos_token_id": 1,
    }


GPU = Case(
    "V4.1 slice",
    v41_slice,
    ["prefill.workers=0"],
    ["--context=8192"],
    Conversations(
        count=30, per_second=3, turns=3, pause_s=2, opening_tokens=6000, follow_up_tokens=256, reply_tokens=128
    ),
    Conversations(count=60, per_second=20, turns=1, opening_tokens=6000, reply_tokens=128),
)
CPU = Case(
    "small Llama",
    small_llama,
    [
        f"{role}.{setting}"
        for role in ("prefill", "decode")
        for setting in ("threads=1", "max_running=16", "cache_tokens=65536")
    ],
    ["--context=2048"],
    Conversations(count=20, per_second=0.7, turns=3, pause_s=3, opening_tokens=768, reply_tokens=32),
    Conversations(count=20, per_second=10, turns=1, opening_tokens=768, reply_tokens=32),
)


async def serve(url: str, workload: Workload, salt: int) -> Summary:
    async with Server(url, 120) as server:
        bodies = Bodies(await server.first_model(), Prompts(workload.block_tokens, VOCAB_SIZE, salt))
        replay = Replay(server, workload, bodies)
        await replay.run()
    summary = summarise(replay.recording, Targets())
    if summary.completed < len(workload.requests):
        raise RuntimeError(f"requests failed: {summary.errors}")
    return summary


async def time_door(url: str, trial: Workload) -> float:
    """The mean by which a first token takes longer at the client than in the router."""

    async def routers_total_s() -> float:
        async with aiohttp.request("GET", f"{url}/metrics") as response:
            return float(re.findall(r"baton_first_token_seconds_sum (.+)", await response.text())[0])

    await serve(url, trial, salt=-1)  # which warms everything up
    before, summary = await routers_total_s(), await serve(url, trial, salt=-2)
    return summary.first_token_s.mean - (await routers_total_s() - before) / summary.completed


def compare(load: str, real: Summary, simulated: Summary) -> bool:
    """Returns whether the median first token and the throughput are both within the tolerance."""

    def show(name: str, figure: Callable[[Any], float]) -> float:
        error = figure(simulated) / figure(real) - 1
        print(f"{load}, {name}: real {figure(real):,.1f}, simulated {figure(simulated):,.1f} ({error:+.0%})")
        return abs(error)

    errors = [
        show("median first token, ms", lambda run: run.first_token_s.p50 * 1e3),
        show("output tokens/s", lambda run: run.output_tokens_per_s),
    ]
    show("mean first token, ms", lambda run: run.first_token_s.mean * 1e3)
    show("median gap, ms", lambda run: run.gap_s.p50 * 1e3)
    show("p99 gap, ms", lambda run: run.gap_s.p99 * 1e3)
    show("hit rate, %", lambda run: run.hit_rate * 100)
    return max(errors) <= TOLERANCE


def foreign_cpu_s() -> float:
    """CPU time since boot, less that of this process and of its children that have ended."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--costs", type=Path, help="a file to keep the costs in; if it exists, they are read from it")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments, began, foreign_s = parser.parse_args(), time.monotonic(), foreign_cpu_s()
    case = GPU if count_gpus(load_config(overrides=arguments.settings)) else CPU
    loads = {"steady": converse(case.steady), "burst": converse(case.burst)}
    trial = converse(replace(case.steady, count=2, per_second=5, pause_s=0.5, seed=1))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, case.name)
        write_config(folder, case.model())
        settings = [override("model.name", str(folder)), *COMMON, *case.settings, *arguments.settings]
        if not (path := arguments.costs or Path(temporary, "costs.json")).exists():
            options = [f"--out={path}", *case.measure_options, *(f"--set={each}" for each in settings)]
            subprocess.run([sys.executable, "-m", "baton", "measure", *options], check=True)
        costs, config = read_costs(path), load_config(overrides=[*settings, *FREE_PORTS])
        with LocalCluster(config) as cluster:
            cluster.start()
            speeds = [
                speed for worker in ask_about_cluster(cluster.url)["workers"] for speed in worker["links"].values()
            ]
            door_s = asyncio.run(time_door(cluster.url, trial))
            runs = [asyncio.run(serve(cluster.url, load, salt)) for salt, load in enumerate(loads.values())]
    link = f", a link of {speeds[0] / 1e9:.1f} GB/s" if speeds else ""
    print(f"{case.name} on {costs.device}{link}; random weights")
    print(f"the steps' fit is off by {StepTimes(costs).mean_error:.1%}, and the server takes {door_s * 1e3:.1f} ms")
    missed = []
    for (name, workload), real in zip(loads.items(), runs, strict=True):
        recording = Simulator(workload, costs, min(speeds, default=float("inf")), door_s).run(config)
        if not compare(name, real, summarise(recording, Targets())):
            missed.append(name)
    took_s = time.monotonic() - began
    print(f"took {took_s:.0f} s, in which other programs used {(foreign_cpu_s() - foreign_s) / took_s:.2f} cores")
    sys.exit(f"not within {TOLERANCE:.0%}: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
