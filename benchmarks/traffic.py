"""Times any OpenAI-compatible server on sampled, penalised and arriving requests: python -m benchmarks.traffic URL

Prompts are random token ids below 30,000 and replies have a fixed length, so a model with random weights will do.
The server must take such prompts and `ignore_eos`. BATON_API_KEY is sent if it is set.
Give several URLs to time each in turn, and to get the first one's speed as a multiple of the others'.
"""

import argparse
import asyncio
import random
import statistics
import time
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from baton.bench.server import Server, ServerError
from baton.errors import BatonError

_TOKENS = range(10, 30_000)
_TIMEOUT_S = 1800
_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_PENALISED = _SAMPLED | {"top_k": 20, "presence_penalty": 1.5, "repetition_penalty": 1.05}


class Workload(NamedTuple):
    clients: int  # each sends its next request when its last has ended
    requests: int
    prompt: int
    reply: int
    options: dict[str, Any]
    varies: bool = False  # lengths are drawn from half to one and a half times these


WORKLOADS = {
    "one": Workload(1, 2, 1024, 256, {}),
    "one_sampled": Workload(1, 2, 1024, 256, _SAMPLED),
    "prefill": Workload(1, 8, 8000, 1, {}),
    "decode64": Workload(64, 64, 128, 384, {}),
    "decode64_sampled": Workload(64, 64, 128, 384, _SAMPLED),
    "decode64_penalised": Workload(64, 64, 128, 384, _PENALISED),
    "decode64_logprobs": Workload(64, 64, 128, 384, {"logprobs": 5}),
    "chat64": Workload(64, 192, 1024, 192, _SAMPLED, varies=True),
    "chat256": Workload(256, 512, 512, 192, _SAMPLED, varies=True),
}


class Result(NamedTuple):
    tokens_per_second: float
    first_token_s: float  # the median
    gap_s: float  # the 99th percentile of the time between a stream's events


def _bodies(workload: Workload, model: str) -> list[dict[str, Any]]:
    """Every server gets the same lengths, and new tokens, so that a second run finds nothing cached."""
    lengths = random.Random(repr(workload))

    def length(mean: int) -> int:
        return round(mean * lengths.uniform(0.5, 1.5)) if workload.varies else mean

    common = {"model": model, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    common |= {"temperature": 0, "return_token_ids": True} | workload.options
    return [
        common | {"prompt": random.choices(_TOKENS, k=length(workload.prompt)), "max_tokens": length(workload.reply)}
        for _ in range(workload.requests)
    ]


async def _stream(server: Server, body: dict[str, Any]) -> list[float]:
    """When the request was sent, and when each event with a choice came."""
    moments, count = [time.perf_counter()], None
    async for chunk in server.stream("/v1/completions", msgspec.json.encode(body)):
        if chunk.choices:
            moments.append(time.perf_counter())
        if chunk.usage:
            count = chunk.usage.completion_tokens
    if count != body["max_tokens"]:
        found = "no usage" if count is None else f"{count} tokens"
        raise ServerError(f"{server.url} reported {found} for a reply of {body['max_tokens']} under ignore_eos")
    return moments


async def _run(server: Server, bodies: list[dict[str, Any]], clients: int) -> Result:
    pending, began = iter(bodies), time.perf_counter()

    async def client() -> list[list[float]]:
        return [await _stream(server, body) for body in pending]

    streams = [each for own in await asyncio.gather(*(client() for _ in range(clients))) for each in own]
    rate = sum(body["max_tokens"] for body in bodies) / (time.perf_counter() - began)
    gaps = sorted(later - earlier for each in streams for earlier, later in pairwise(each[1:])) or [0.0]
    return Result(rate, statistics.median(each[1] - each[0] for each in streams), gaps[len(gaps) * 99 // 100])


async def measure(url: str, model: str | None, workload: Workload) -> Result:
    async with Server(url, _TIMEOUT_S) as server:
        model = model or await server.first_model()
        brief = workload._replace(requests=workload.clients, prompt=8000 // max(8, workload.clients), reply=8)
        await _run(server, _bodies(brief, model), workload.clients)
        return await _run(server, _bodies(workload, model), workload.clients)


def main(command: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", help="by default, the first that each server lists")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    arguments, ratios = parser.parse_args(command), []
    for name in arguments.workloads:
        try:
            results = [asyncio.run(measure(url, arguments.model, WORKLOADS[name])) for url in arguments.urls]
        except BatonError as error:
            raise SystemExit(f"error: {name}: {error}") from None
        ratios.append([results[0].tokens_per_second / each.tokens_per_second for each in results[1:]])
        cells = [
            f"{rate:8,.1f} tokens/s, first token {first * 1e3:6.1f} ms, p99 gap {gap * 1e3:5.1f} ms"
            for rate, first, gap in results
        ]
        print(f"{name:19}", " | ".join(cells), *(f"{each:.2f}×" for each in ratios[-1]), flush=True)
    for url, own in zip(arguments.urls[1:], zip(*ratios, strict=True), strict=True):
        print(f"geometric mean against {url}: {statistics.geometric_mean(own):.2f}×")


if __name__ == "__main__":
    main()
