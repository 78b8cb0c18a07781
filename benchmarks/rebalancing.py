"""Simulates the cache tiers and the planner: python -m benchmarks.rebalancing tiers|planner [--trace FILE]

The steps cost what the V4.1 slice's did on an H200, with random weights.
"""

import argparse
import gc
import random
from itertools import count, islice
from pathlib import Path

from msgspec.structs import replace

from baton.bench.simulation.cluster import Simulator
from baton.bench.simulation.costs import read_costs
from baton.bench.summary import Targets, summarise
from baton.bench.synthetic import AGENTS, converse
from baton.bench.traces import read_trace
from baton.bench.workload import Request, Workload, blocks_for
from baton.config.load import load_config

COSTS = read_costs(Path(__file__).parents[1] / "examples" / "costs" / "v41-slice-h200.json")
BLOCK_TOKENS = 512
# Requests a second, and their mean tokens of prompt and of reply. Each alone keeps about seven workers full.
READING, WRITING, MIXED = (12, 20_000, 300), (17, 1500, 2000), (10, 13_000, 1900)


def run(label: str, simulator: Simulator, *settings: str) -> float:
    gc.collect()
    gc.disable()  # a collection walks every prompt under way
    recording = simulator.run(load_config(overrides=settings))
    summary = summarise(recording, Targets())
    assert summary.first_token_s and summary.hit_rate is not None
    print(
        f"{label:<24} goodput {summary.goodput:6.2f}/s, {summary.attainment:6.1%} within targets, hit rate "
        f"{summary.hit_rate:5.1%}, median first token {summary.first_token_s.p50:6.2f} s, "
        f"{recording.role_changes} changes of role",
        flush=True,
    )
    return summary.goodput


def distinct_tokens(workload: Workload) -> int:
    return len({each for request in workload.requests for each in request.hash_ids}) * workload.block_tokens


def tiers(workload: Workload, workers: int) -> None:
    """The pools together hold a tenth of the load's distinct tokens."""
    pool = distinct_tokens(workload) // 10 // workers
    print(
        f"{workload.name}: pools of {pool:,} tokens; any unbounded cache's hits end at {workload.ideal_hit_rate():.1%}"
    )
    layout = [f"{role}.workers={workers // 2}" for role in ("prefill", "decode")]
    small = [*layout, *(f"{role}.cache_tokens={pool}" for role in ("prefill", "decode"))]
    simulator = Simulator(workload, COSTS, 50e9)
    run("no tiers", simulator, *small, "cache.host_gb=0")
    run("host memory", simulator, *small)
    run("a shared folder", simulator, *small, "cache.host_gb=0", "cache.disk_path=simulated")
    run("both", simulator, *small, "cache.disk_path=simulated")
    endless = replace(COSTS, block_counts=dict.fromkeys(COSTS.block_counts, 1 << 20))
    run("unbounded pools", Simulator(workload, endless, 50e9), *layout, "cache.host_gb=0")


def planner(workload: Workload, workers: int, splits: list[int]) -> None:
    """Queues are short, so that a split which is overloaded refuses requests and recovers at once."""
    simulator = Simulator(workload, COSTS, 50e9)
    print(workload.name)

    def split(prefill: int) -> list[str]:
        return [f"prefill.workers={prefill}", f"decode.workers={workers - prefill}", "decode.max_waiting=32"]

    planned = run("planner, from even", simulator, *split(workers // 2), "planner.enabled=true")
    fixed = {
        prefill: run(f"{prefill}:{workers - prefill}", simulator, *split(prefill))
        for prefill in splits or range(1, workers)
    }
    print(f"the planner gives {planned / max(fixed.values()):.2f}× the goodput of the best fixed split")


def phases(name: str, shapes: list[tuple[int, int, int]], seconds: float) -> Workload:
    """Unrelated prompts, arriving as a Poisson process. Lengths are drawn evenly from half to one and a half times."""
    draw, ids, requests, now = random.Random(0), count(), [], 0.0
    for number, (rate, *means) in enumerate(shapes, 1):
        while (now := now + draw.expovariate(rate)) < number * seconds:
            prompt, reply = (round(mean * draw.uniform(0.5, 1.5)) for mean in means)
            requests.append(Request(now, prompt, reply, tuple(islice(ids, blocks_for(prompt, BLOCK_TOKENS)))))
    return Workload.of(name, BLOCK_TOKENS, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tiers", "planner"])
    parser.add_argument("--trace", type=Path, help="Mooncake's format; by default the loads are made up")
    parser.add_argument("--rate", type=float, help="of the trace, in requests a second")
    parser.add_argument("--workers", type=int, help="by default 4 for tiers, and 8 for the planner")
    parser.add_argument("--splits", type=int, nargs="+", default=[], help="prefill workers to try; by default all")
    arguments = parser.parse_args()
    if arguments.trace:
        trace = read_trace(arguments.trace)
        workloads = [trace.at_rate(arguments.rate) if arguments.rate else trace]
    elif arguments.part == "tiers":
        workloads = [converse(replace(AGENTS, count=320, per_second=2, turns=8, pause_s=60, opening_tokens=28_000))]
    else:
        workloads = [phases("swinging", [READING, WRITING, READING], 100), phases("steady", [MIXED], 150)]
    for workload in workloads:
        if arguments.part == "tiers":
            tiers(workload, arguments.workers or 4)
        else:
            planner(workload, arguments.workers or 8, arguments.splits)


if __name__ == "__main__":
    main()
