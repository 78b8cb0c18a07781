"""Looks inside the V4.1 slice's decode steps at 8k context: python -m benchmarks.decode_step

It counts the experts that a step visits, which the memory floor assumes, and profiles the time between kernels.
It also finds the memory that torch does not count.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from heapq import nlargest
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from baton.config.load import load_config
from baton.engine.engine import BUSY_WAIT_S, Engine
from baton.engine.scheduler.sequence import Sequence
from baton.engine.startup import build_engine
from baton.messages import Job
from baton.models.layers.moe import MoE
from baton.models.layers.routers import Routes
from baton.models.registry import load_model
from baton.sampling import Sampling
from benchmarks.slices import write_config
from benchmarks.v41_slice import DECODE_STEP_BYTES, decode_step_bytes, slice_config

CONTEXT = 8192
TIMED_STEPS = 200
PROFILED_STEPS = 60
COUNTED_STEPS = 300  # long enough to see greedy replies converge, if they do


def run_until(engine: Engine, condition: Callable[[], bool]) -> None:
    while not condition():
        if not engine.advance():
            time.sleep(BUSY_WAIT_S)  # as a worker does
        engine.scheduler.take_events()


def decode(engine: Engine, steps: int) -> None:
    newest = engine.scheduler.running[-1]
    length = max(len(newest.tokens), newest.job.prompt_length + 1) + steps
    run_until(engine, lambda: len(newest.tokens) >= length)


def gaps(run: Callable[[], None]) -> tuple[list[float], float]:
    """The stretches in which no kernel or copy was under way, and the whole time profiled, in microseconds."""
    for _ in range(2):  # the profiler's first use stalls the host
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            run()
    ranges = (each.time_range for each in profiler.events() if each.device_type == DeviceType.CUDA)
    spans = sorted((each.start, each.end) for each in ranges)
    reached = list(accumulate((end for _, end in spans), max))
    between = [start - end for (start, _), end in zip(spans[1:], reached, strict=False) if start > end]
    return between, reached[-1] - spans[0][0]


def bytes_outside_torch() -> int:
    """Those of an otherwise idle card: the CUDA context, loaded kernels and instantiated graphs."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drafts", action="store_true", help="load DSpark too, and find only the memory")
    drafts = parser.parse_args().drafts
    # By batch size and layer. A graph's tensors are the last to be recorded, and each replay writes them again.
    chosen: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    route = MoE.route

    def recorded_route(moe: MoE, x: Tensor, *others: Any) -> Routes:
        routes = route(moe, x, *others)
        if len(x) in DECODE_STEP_BYTES:
            chosen[len(x)][id(moe)] = routes.chosen
        return routes

    with tempfile.TemporaryDirectory() as folder, patch.object(MoE, "route", recorded_route):
        write_config(Path(folder), slice_config())
        method = "auto" if drafts else "none"
        config = load_config(overrides=[f"model.name={folder}", "model.weights=random", f"speculation.method={method}"])
        loaded, context = load_model(config.model, config.speculation), bytes_outside_torch()
        engine, _ = build_engine(loaded, config.decode, report=lambda _: None)
    graphs = bytes_outside_torch() - context
    print(f"outside torch: {context / 1e9:.2f} GB for the context, and {graphs / 1e9:.2f} GB for kernels and graphs")
    if drafts:
        return
    scheduler, sampling = engine.scheduler, Sampling(max_tokens=CONTEXT, temperature=0)
    tokens = random.Random(0)
    for batch, assumed_bytes in DECODE_STEP_BYTES.items():
        for _ in range(batch - len(scheduler.running)):
            prompt = tokens.choices(range(10, 100_000), k=CONTEXT)
            scheduler.add(Sequence(scheduler.cache.spec, 0, Job(prompt, CONTEXT, sampling)))
        run_until(engine, lambda: not scheduler.waiting)
        decode(engine, 10)
        began = time.perf_counter()
        decode(engine, TIMED_STEPS)
        print(f"batch {batch}: {(time.perf_counter() - began) / TIMED_STEPS * 1e3:.2f} ms a step, without a router")
        counts = []
        for _ in range(COUNTED_STEPS // 10):
            decode(engine, 10)
            counts += [len(experts.unique()) for experts in chosen[batch].values()]
        visited = statistics.fmean(counts)
        read = f"{decode_step_bytes(batch, visited) / 1e9:.1f} GB where the floor has {assumed_bytes / 1e9:.1f}"
        print(f"batch {batch}: {visited:.2f} experts a layer and at least {min(counts)}, so {read}")
        idle, whole = gaps(lambda: decode(engine, PROFILED_STEPS))
        shares = (
            f"{sum(idle) / whole:.1%} of {whole / 1e3:.0f} ms, and {sum(nlargest(3, idle)) / whole:.1%} in three gaps"
        )
        print(f"batch {batch}: under the profiler, the GPU was idle for {shares}", flush=True)


if __name__ == "__main__":
    main()
