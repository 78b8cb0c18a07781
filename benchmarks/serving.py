"""Serves a slice with a worker of each role, and times it at the client: python -m benchmarks.serving

Every cold prompt comes by the remote route. Decoding is timed on its repeat, which takes the local one.
"""

import argparse
import asyncio
import importlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from baton.cluster.local import LocalCluster
from baton.config.load import load_config
from benchmarks.slices import write_config, write_tokenizer

CONTEXT = 8192
REPLY = 400
SLICES = sorted(path.stem.removesuffix("_slice") for path in Path(__file__).parent.glob("*_slice.py"))
STAGE_NAMES = {"fetching the model": "drawing weights"}
FREE_PORTS = ["router.port=0", "router.grpc_port=0", "router.worker_port=0"]

_RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}}, "required": ["name"]}
_RECORDS = {"type": "array", "items": _RECORD | {"additionalProperties": False}, "minItems": REPLY}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p with top-k": {"temperature": 0.7, "top_p": 0.9, "top_k": 20},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
    "a JSON schema": {"structured_outputs": {"json": _RECORDS}, "ignore_eos": False},
}


class Stream(NamedTuple):
    sent: float
    arrivals: list[float]  # of each token
    acceptance_length: float
    last_token: int


class Load:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._random = random.Random(0)
        self._cached: dict[tuple[int, int], list[list[int]]] = {}

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(range(10, 100_000), k=length)

    async def metrics(self) -> str:
        async with self._session.get("/metrics") as response:
            return await response.text()

    async def metric(self, name: str) -> float:
        return float(re.findall(rf"^{name} (.+)", await self.metrics(), re.MULTILINE)[0])

    async def stream(self, prompt: list[int], tokens: int, route: str, **more: Any) -> Stream:
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
        body = json.dumps({"prompt": prompt} | options | more)
        sent, arrivals = time.perf_counter(), []
        async with self._session.post("/v1/completions", data=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    arrivals += [time.perf_counter()] * len(chunk["choices"][0]["token_ids"])
        if chunk["baton"]["route"] != route:
            raise RuntimeError(f"expected the {route} route: {chunk['baton']}")
        return Stream(sent, arrivals, chunk["baton"]["acceptance_length"] or 1, chunk["choices"][0]["token_ids"][-1])

    async def first_token_seconds(self, prompt: list[int]) -> float:
        stream = await self.stream(prompt, 1, "remote")
        return stream.arrivals[0] - stream.sent

    async def cached_prompts(self, batch: int, context: int) -> list[list[int]]:
        if (batch, context) not in self._cached:
            prompts = self._cached[batch, context] = [self.prompt(context) for _ in range(batch)]
            first_tokens = await asyncio.gather(*map(self.first_token_seconds, prompts))
            if context > CONTEXT:
                print(f"{context:,} tokens: {first_tokens[0]:.1f} s to the first token")
        return self._cached[batch, context]

    async def decode(self, prompts: list[list[int]], **options: Any) -> tuple[float, float]:
        """Seconds per token of each stream while all of a batch are decoding, and the mean acceptance length."""
        batch = len(prompts)
        streams = await asyncio.gather(*(self.stream(prompt, REPLY, "local", **options) for prompt in prompts))
        if len({each.last_token for each in streams}) < batch / 2:
            print("warning: the replies have converged, so a step may visit fewer experts than its floor assumes")
        start, stop = max(each.arrivals[16] for each in streams), min(each.arrivals[-16] for each in streams)
        tokens = sum(start < when <= stop for each in streams for when in each.arrivals)
        return (stop - start) * batch / tokens, statistics.mean(each.acceptance_length for each in streams)


async def prefill(load: Load) -> float:
    return CONTEXT / statistics.median([await load.first_token_seconds(load.prompt(CONTEXT)) for _ in range(7)])


async def follow_up(load: Load) -> float:
    """The median time to the first token of turns that each add 64 tokens."""
    prompt, seconds = load.prompt(CONTEXT), []
    await load.first_token_seconds(prompt)
    for _ in range(9):
        stream = await load.stream(prompt := prompt + load.prompt(64), 1, "local")
        seconds.append(stream.arrivals[0] - stream.sent)
    return statistics.median(seconds)


async def step_of_1(load: Load) -> float:
    seconds_per_token, acceptance_length = await load.decode(await load.cached_prompts(1, CONTEXT))
    return seconds_per_token * acceptance_length


async def token_of_64(load: Load, **options: Any) -> float:
    return (await load.decode(await load.cached_prompts(64, CONTEXT), **options))[0]


async def penalties_after_128k(load: Load) -> float:
    """A penalised step as a multiple of a greedy one. The 64 prompts differ only at their ends."""
    (shared,) = await load.cached_prompts(1, 1 << 17)
    prompts = [shared + load.prompt(8) for _ in range(64)]
    return (await load.decode(prompts, **OPTIONS["penalties"]))[0] / (await load.decode(prompts))[0]


async def scoring(load: Load) -> float:
    streams = [await load.stream(load.prompt(CONTEXT), 1, "local", echo=True, logprobs=1) for _ in range(3)]
    return CONTEXT / statistics.median(each.arrivals[0] - each.sent for each in streams)


async def end_of_handoff(load: Load) -> float:
    """The worst of five times from the end of prefill until the request can decode, as the router reckons it."""
    await load.first_token_seconds(load.prompt(CONTEXT))  # the first one allocates
    seconds = []
    for _ in range(5):
        before = await load.metric("baton_transfer_seconds_sum")
        await load.stream(load.prompt(65536), 2, "remote")
        seconds.append(await load.metric("baton_transfer_seconds_sum") - before)
    print(f"hand-offs at 64k: {', '.join(f'{each * 1e3:.2f}' for each in seconds)} ms")
    return max(seconds)


async def step_at_1m(load: Load) -> float:
    return (await load.decode(await load.cached_prompts(1, 1_000_000)))[0]


async def drafts_beside_prompt(load: Load) -> float:
    """The share of 16 streams' steps that verify drafts, while their worker also computes a prompt."""

    async def counts() -> list[float]:
        return [await load.metric(f"baton_{name}") for name in ("draft_rounds_total", "inter_token_seconds_count")]

    streams = asyncio.gather(*(load.stream(load.prompt(64), REPLY, "local") for _ in range(16)))
    await asyncio.sleep(1)
    before, prompt, after = await counts(), await load.stream(load.prompt(CONTEXT), 1, "local"), await counts()
    arrivals = [[when for when in each.arrivals if when > prompt.sent] for each in await streams]
    drafted, steps = (late - early for early, late in zip(before, after, strict=True))
    longest_gap = max(late - early for each in arrivals for early, late in pairwise(each))
    print(
        f"beside the prompt: {steps / 16:.1f} steps a stream, a longest gap of {longest_gap * 1e3:.0f} ms, "
        f"{(prompt.arrivals[0] - prompt.sent) * 1e3:.0f} ms to its first token"
    )
    return drafted / steps


PLAIN = ("speculation.method=none",)
EVERY_LAYER = (*PLAIN, "model.decoder_replay=false", "decode.max_running=1")
ALL_DRAFTS = ("speculation.shorten=false", "decode.max_running=1")
ONE_WORKER = ("speculation.shorten=false", "prefill.workers=0", "decode.step_tokens=2048")
EVERY_DRAFT = ("speculation.shorten=false",)
DEFAULTS = ()
Measurement = tuple[tuple[str, ...], Callable[[Load], Awaitable[float]]]
WITH_OPTIONS = [token_of_64, *(partial(token_of_64, **each) for each in OPTIONS.values() if each), penalties_after_128k]
PARTS: dict[str, list[Measurement]] = {
    "prefill": [(PLAIN, prefill)],
    "follow-up": [(PLAIN, follow_up)],
    "replay": [(PLAIN, prefill), (EVERY_LAYER, prefill)],
    "decode": [(PLAIN, step_of_1), (PLAIN, token_of_64)],
    "options": [(PLAIN, each) for each in WITH_OPTIONS],
    "options-with-drafts": [(EVERY_DRAFT, each) for each in WITH_OPTIONS],
    "scoring": [(PLAIN, scoring)],
    "speculation": [(PLAIN, step_of_1), (ALL_DRAFTS, step_of_1), (PLAIN, token_of_64), (DEFAULTS, token_of_64)],
    "mixed": [(ONE_WORKER, drafts_beside_prompt)],
    "handoff": [(DEFAULTS, end_of_handoff)],
    "long": [(PLAIN, step_of_1), (PLAIN, step_at_1m)],
}


def report(part: str, figures: list[float], floors: dict[int, float]) -> None:
    match part, figures:
        case "prefill", [rate]:
            print(f"prefill at 8k: {rate:,.0f} tokens/s")
        case "follow-up", [seconds]:
            print(f"64 more tokens at 8k, on the decode worker: {seconds * 1e3:.1f} ms to the first token")
        case "replay", [replayed, whole]:
            print(f"prefill at 8k, every layer: {whole:,.0f} tokens/s; decoder replay gives {replayed / whole:.2f}×")
        case "decode", steps:
            for (batch, floor), step in zip(floors.items(), steps, strict=True):
                print(f"decode at 8k, batch {batch}: {step * 1e3:.2f} ms, {step / floor:.2f}× {floor * 1e3:.2f} ms")
        case "options" | "options-with-drafts", [greedy, *others, long]:
            shares = (f"{name} {each / greedy - 1:+.1%}" for name, each in zip(list(OPTIONS)[1:], others, strict=True))
            print(f"{part} at batch 64, against greedy: {', '.join(shares)}, penalties after 128k {long - 1:+.1%}")
        case "scoring", [rate]:
            print(f"scoring an 8k prompt: {rate:,.0f} tokens/s")
        case "speculation", [plain, drafted, plain_64, drafted_64]:
            print(f"drafting and verifying five tokens, batch 1: {drafted * 1e3:.2f} ms, {drafted / plain:.2f} steps")
            print(f"useless drafts, batch 64: {plain_64 / drafted_64:.1%} of plain throughput")
        case "mixed", [share]:
            print(f"streams beside an 8k prompt: {share:.0%} of their steps verify drafts")
        case "handoff", [seconds]:
            print(f"hand-off at 64k, from the end of prefill: {seconds * 1e3:.2f} ms at worst")
        case "long", [short, long]:
            print(f"decode at 1M, batch 1: {long * 1e3:.2f} ms, {long / short:.2f}× the step at 8k")


def describe_card() -> tuple[str, float]:
    """Its name and read bandwidth, measured in another process, which then leaves the card to the workers."""
    script = "from benchmarks.kernels.timing import *; print(read_bandwidth(), torch.cuda.get_device_name())"
    bandwidth, name = subprocess.check_output([sys.executable, "-c", script], text=True).strip().split(maxsplit=1)
    return name, float(bandwidth)


async def measure(url: str, wanted: list[Measurement]) -> dict[Measurement, float]:
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, headers=headers, timeout=timeout, read_bufsize=1 << 22) as session:
        load = Load(session)
        figures = {measurement: await measurement[1](load) for measurement in wanted}
        await asyncio.sleep(1.2)  # for the workers' next look at their memory
        metrics = await load.metrics()
    memory, late = (
        [float(value) for value in re.findall(rf"baton_worker_{name}{{.+}} (.+)", metrics)]
        for name in ("working_bytes", "late_kernels")
    )
    print(f"at most {max(memory) / 1e9:.1f} GB besides weights and cache; {sum(late):.0f} late kernels")
    return figures


def start(cluster: LocalCluster) -> str:
    """Returns where the time of the slowest worker went."""
    began, stages = time.perf_counter(), defaultdict[str, dict[str, float]](dict)

    def note(workers: list[dict[str, Any]]) -> None:
        for worker in workers:
            activity = (worker["loading"] or "ready").rstrip("%0123456789 ")
            stages[worker["id"]].setdefault(STAGE_NAMES.get(activity, activity), time.perf_counter() - began)

    cluster.start(note)
    moments = {"importing": 0.0} | max(stages.values(), key=lambda each: each["ready"])
    spans = (f"{name} {stop - since:.1f}" for (name, since), (_, stop) in pairwise(moments.items()))
    return f"ready in {time.perf_counter() - began:.0f} s ({', '.join(spans)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all for v41, else prefill and decode")
    parser.add_argument("--slice", choices=SLICES, default="v41")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments = parser.parse_args()
    card, bandwidth = describe_card()
    print(f"{card}, reading {bandwidth / 1e12:.2f} TB/s; random weights")
    model = importlib.import_module(f"benchmarks.{arguments.slice}_slice")
    floors = {batch: size / bandwidth for batch, size in model.DECODE_STEP_BYTES.items()}
    unreported, figures = arguments.parts or list(PARTS if arguments.slice == "v41" else ["prefill", "decode"]), {}
    wanted = list(dict.fromkeys(measurement for part in unreported for measurement in PARTS[part]))
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), model.slice_config())
        write_tokenizer(Path(folder), model.slice_config())
        for scenario in dict.fromkeys(settings for settings, _ in wanted):
            settings = [f"model.name={folder}", "model.weights=random", "policy.type=threshold", *FREE_PORTS]
            settings += [*scenario, *arguments.settings]
            with LocalCluster(load_config(overrides=settings)) as cluster:
                print(f"{start(cluster)} with {' '.join([*scenario, *arguments.settings]) or 'the defaults'}")
                figures |= asyncio.run(measure(cluster.url, [each for each in wanted if each[0] == scenario]))
            for part in [part for part in unreported if set(PARTS[part]) <= set(figures)]:
                report(part, [figures[each] for each in PARTS[part]], floors)
                unreported.remove(part)


if __name__ == "__main__":
    main()
