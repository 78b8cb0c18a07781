"""Times one rank of the released V4.1, and counts its collectives: python -m benchmarks.one_rank --tp 8 --attention cp

Weights are random and Engram's tables are small. The other ranks are emulated and collectives take no time, so speeds
are upper bounds. Batches count the streams of all ranks.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from baton.config.load import load_config
from baton.distributed.emulated_group import EmulatedGroup
from baton.engine.one_rank import OneRank, build_one_rank
from baton.engine.scheduler.sequence import Sequence
from baton.engine.step_time import StepShape
from baton.messages import Job
from baton.sampling import Sampling
from benchmarks.decode_step import decode, gaps, run_until
from benchmarks.slices import write_config
from benchmarks.v41_slice import slice_config

CONTEXT, LONG_PROMPT = 8192, 1 << 18
BATCHES, DECODE_STEPS = (1, 16, 64), 40
MIXED_STREAMS, MIXED_CHUNK, MIXED_STEPS = 64, 1024, 12
PARTS = ("prefill", "long", "decode", "mixed")


class Timer:
    def __init__(self, rank: OneRank) -> None:
        self._engine, self._graphs, self._ranks = rank.engine, rank.runner.graphs, rank.loaded.ranks
        self._model, self._scheduler, self._random = rank.loaded.model, rank.engine.scheduler, random.Random(0)
        self._context = self._tokens(CONTEXT)
        self._caches = self._ranks.all.size // self._ranks.replica.size

    def prefill(self) -> str:
        seconds = statistics.median(self._prefill(CONTEXT) for _ in range(5))
        speed = self._caches * CONTEXT / seconds
        return f"{seconds * 1e3:.1f} ms, {speed:,.0f} tokens/s; {self._traffic(lambda: self._prefill(CONTEXT))}"

    def long(self) -> str:
        return f"{self._prefill(LONG_PROMPT):.2f} s for {LONG_PROMPT:,} tokens"

    def decode(self) -> str:
        lines = []
        for batch in sorted({max(each, self._caches) for each in BATCHES}):
            self._start_streams(batch // self._caches)
            began = time.perf_counter()
            decode(self._engine, DECODE_STEPS)
            step_s = (time.perf_counter() - began) / DECODE_STEPS
            lines.append(f"batch {batch}: {step_s * 1e3:.2f} ms; {self._traffic(lambda: decode(self._engine, 3))}")
        return "\n  ".join(["", *lines])

    def mixed(self) -> str:
        """Steps in which this rank has streams with drafts, and a chunk of prompt."""
        self._start_streams(MIXED_STREAMS)
        self._add(self._tokens(4 * MIXED_STEPS * MIXED_CHUNK), 1).chunk_tokens = MIXED_CHUNK
        shapes: list[StepShape] = []
        self._engine.on_step = shapes.append

        def run() -> None:
            shapes.clear()
            run_until(self._engine, lambda: len(shapes) >= MIXED_STEPS)

        with patch.object(self._model, "forward", side_effect=AssertionError("a step was not replayed")):
            idle, whole = gaps(run)
        shape = shapes[-1]
        held = f"{shape.decodes} streams, {shape.drafts} drafts and {shape.tokens} prompt tokens"
        return f"{held}: {whole / MIXED_STEPS / 1e3:.1f} ms, as graphs; the GPU is idle for {sum(idle) / whole:.1%}"

    def end_all(self) -> None:
        for sequence in list(self._scheduler.running):
            self._scheduler.end(sequence)
        run_until(self._engine, lambda: not self._engine.busy)

    def _prefill(self, length: int) -> float:
        prompt = self._tokens(length)
        began, sequence = time.perf_counter(), self._add(prompt, 1)
        run_until(self._engine, lambda: len(sequence.tokens) > length)
        return time.perf_counter() - began

    def _start_streams(self, count: int) -> None:
        for _ in range(count - len(self._scheduler.running)):
            self._add(self._context + self._tokens(8), CONTEXT)
        run_until(self._engine, lambda: not self._scheduler.waiting)
        decode(self._engine, 5)

    def _traffic(self, step: Callable[[], object]) -> str:
        """A replayed graph makes no calls to count, so these steps are launched kernel by kernel."""
        group, launches = self._ranks.all, []
        if not isinstance(group, EmulatedGroup):
            return "no collectives"

        def launch(stage: Callable[..., object], *sizes: object) -> object:
            launches.append(stage.__name__)
            with self._graphs.in_pool():
                return stage(*sizes)

        group.traffic.collectives = group.traffic.received_bytes = 0
        with patch.object(self._graphs, "run", launch):
            step()
        steps = launches.count("_forward")
        return (
            f"{group.traffic.collectives / steps:.0f} collectives, {group.traffic.received_bytes / steps / 1e6:.2f} MB"
        )

    def _add(self, prompt: list[int], reply: int) -> Sequence:
        sampling = Sampling(max_tokens=reply, temperature=1, seed=self._random.getrandbits(32))
        sequence = Sequence(self._scheduler.cache.spec, 0, Job(prompt, len(prompt), sampling))
        self._scheduler.add(sequence)
        return sequence

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(10, 100_000), k=count)


def build(tp: int, ep: int, attention: str, drafts: bool, settings: list[str]) -> Timer:
    layout = [f"tp={tp}", f"ep={ep}", *([] if attention == "tp" else [f"attention_{attention}=true"])]
    layout += [f"max_running={MIXED_STREAMS + drafts}", f"cache_tokens={2 * LONG_PROMPT}"]
    speculation = "speculation.shorten=false" if drafts else "speculation.method=none"
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), slice_config(experts=384, draft_experts=128))
        model = [f"model.name={folder}", "model.weights=random", speculation]
        config = load_config(overrides=[*model, *(f"decode.{each}" for each in layout), *settings])
        return Timer(build_one_rank(config, "decode"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=8, help="ranks")
    parser.add_argument("--ep", type=int, help="by default, as many")
    parser.add_argument("--attention", choices=("tp", "dp", "cp"), default="cp", help="what ranks divide")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:3], help="`mixed` turns drafts on for all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    drafts = "mixed" in arguments.parts
    timer = build(arguments.tp, arguments.ep or arguments.tp, arguments.attention, drafts, arguments.set)
    for part in arguments.parts:
        print(f"{part}: {getattr(timer, part)()}", flush=True)
        timer.end_all()


if __name__ == "__main__":
    main()
