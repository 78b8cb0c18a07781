"""Hurts a four-worker cluster at random while it serves V4.1-mini, and checks every reply: python -m benchmarks.soak

Each worker has a network namespace of its own, so it needs root, iproute2 and nftables.
"""

import argparse
import json
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tests.support.lab import Lab
from tests.support.network import Network
from tests.support.served import token_ids, wait_until

NODES = ("prefill1", "prefill2", "decode1", "decode2")
CLIENTS = 12
EXACT = ["model.dtype=float32", "model.kv_cache=unrounded", "model.max_length=256", "model.block_tokens=16"]
SMALL_POOLS = [f"{role}.{key}" for role in ("prefill", "decode") for key in ("cache_tokens=512", "step_tokens=128")]
SETTINGS = [
    "policy.type=threshold",
    "policy.max_local_prefill_tokens=48",
    "transfer.parcel_kib=64",
    "transfer.timeout_s=3",
]
Case = dict[str, Any]


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    memory_mb: list[int] = field(default_factory=list)  # of the processes that are never killed, after each tenth


def make_cases(model: Path, count: int, chance: random.Random) -> list[Case]:
    """Cuts of a few texts, so that prompts share prefixes."""
    texts = [json.loads(line)["prompt_ids"] for line in (model / "prompts.jsonl").read_text().splitlines()][:12]
    return [
        {
            "prompt": chance.choice(texts)[: chance.randint(1, 110)],
            "max_tokens": chance.randint(1, 14),
            "temperature": chance.choice([0, 0.7]),
            "seed": number,
        }
        for number in range(count)
    ]


class Soak:
    def __init__(self, lab: Lab, network: Network, cases: list[tuple[Case, list[int]]], seed: int) -> None:
        self.tally = Tally()
        self._lab, self._network, self._cases, self._seed = lab, network, cases, seed
        self._on = {"router": lab.start("router")} | {node: lab.start(node[:-1], node=node) for node in NODES}
        self._in_flight: set[int] = set()
        self._done = threading.Event()
        lab.restore()

    def run(self, requests: int, calm_s: float) -> None:
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            hurting = pool.submit(self._hurt, calm_s)
            try:
                for number, outcome in enumerate(pool.map(self._ask, range(requests)), 1):
                    self.tally.outcomes.update(outcome)
                    if number % (requests // 10) == 0:
                        steady = (psutil.Process(self._on[node].process.pid) for node in ("router", *NODES[::2]))
                        self.tally.memory_mb.append(sum(process.memory_info().rss for process in steady) >> 20)
            finally:
                self._done.set()
            hurting.result()
        self._lab.restore()
        self._lab.wait_until_idle()

    def _ask(self, number: int) -> list[str]:
        chance = random.Random(f"{self._seed} {number}")
        case, expected = chance.choice(self._cases)
        pending = self._lab.send(stream=True, **case)
        if chance.random() < 0.1:
            time.sleep(chance.random() / 2)
            pending.leave()
            return ["cancelled"]
        self._in_flight.add(number)
        events = pending.result(status=None)
        self._in_flight.remove(number)
        if pending.status != 200 or "error" in events[-1]:
            self.tally.problems.append(f"request {number} failed: {events if pending.status != 200 else events[-1]}")
            return ["failed"]
        tokens = [token for event in events for token in token_ids(event)]
        if tokens != expected or sum(bool(event["choices"][0]["finish_reason"]) for event in events) != 1:
            self.tally.problems.append(f"request {number} gave {tokens}, not {expected}")
            return ["wrong"]
        served = events[-1]["baton"]
        return ["right", f"{served['route']}: {served['reason']}", *["migrated"] * served["migrations"]]

    def _hurt(self, calm_s: float) -> None:
        """One fault at a time, and never two in a request's life, because one that loses two workers is failed."""
        chance, network = random.Random(self._seed), self._network
        kinds = ["kill", "freeze", "cut from the router", "cut a KV link"]
        while True:
            for kind in chance.sample(kinds, len(kinds)):
                if self._done.wait(chance.uniform(0, 2 * calm_s)):
                    return
                node = chance.choice(NODES[1::2] if kind == "kill" else NODES)
                with ExitStack() as fault:
                    if kind == "kill":
                        self._on[node].kill()
                    elif kind == "freeze":
                        fault.enter_context(self._on[node].frozen())
                    else:
                        peers = [each for each in NODES if each[0] != node[0]]
                        fault.enter_context(network.partition(node, chance.choice(peers) if "KV" in kind else "router"))
                    time.sleep(0 if kind == "kill" else chance.uniform(1, 6))
                self.tally.faults[kind] += 1
                time.sleep(1)
                self._lab.restore()
                survivors = set(self._in_flight)
                wait_until(lambda survivors=survivors: not survivors & self._in_flight)


def soak(model: Path, requests: int, seed: int, calm_s: float) -> Tally:
    cases = make_cases(model, max(20, requests // 20), random.Random(seed))
    with tempfile.TemporaryDirectory() as logs:
        with Lab(model, Path(logs), *EXACT, "speculation.method=none") as lab:
            lab.start("router"), lab.start("decode")
            lab.restore()
            baselines = [token_ids(lab.complete(cache_salt=str(case["seed"]), **case)) for case in cases]
        with (
            Network("router", *NODES) as network,
            network.inside("router"),
            Lab(model, Path(logs), *EXACT, *SMALL_POOLS, *SETTINGS, network=network) as lab,
        ):
            run = Soak(lab, network, list(zip(cases, baselines, strict=True)), seed)
            run.run(requests, calm_s)
            run.tally.problems += [each.log for each in lab.components if "Traceback" in each.log]
            run.tally.outcomes["draft rounds"] = int(lab.metric("baton_draft_rounds_total"))
    return run.tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="V4.1-mini's folder")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calm", type=float, default=3, help="mean seconds between a recovery and the next fault")
    arguments = parser.parse_args()
    tally = soak(arguments.model, arguments.requests, arguments.seed, arguments.calm)
    print(f"requests: {dict(tally.outcomes)}\nfaults: {dict(tally.faults)}\nmemory, MB: {tally.memory_mb}")
    print("nothing is pinned")
    raise SystemExit("\n".join(tally.problems) or 0)


if __name__ == "__main__":
    main()
