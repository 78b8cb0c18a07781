"""Times one router's decisions among many workers: python -m benchmarks.router

Times are of this thread on a core, so that other programs count for little. benchmarks/relay.py measures streaming.
"""

import argparse
import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from baton import messages as m
from baton.bench.prompts import Prompts
from baton.bench.records import percentiles
from baton.bench.workload import Request
from baton.cache.hashing import BlockHashes
from baton.chat.loading import load_model_text
from baton.config.load import load_config
from baton.hub import model_folder
from baton.router.core import Router
from baton.router.generation import Generation, compact
from baton.sampling import Sampling
from benchmarks.mock_workers import SPEC, registration

PROMPT_TOKENS = 32_768
PROMPT_BLOCKS = PROMPT_TOKENS // SPEC.block_tokens
SHARED_BLOCKS = 8  # a system prompt that every worker has
UNDER_WAY = 256
VOCAB_SIZE = 32_000


class Fleet:
    """Each conversation is cached on one worker of each role."""

    def __init__(self, workers: int, blocks: int) -> None:
        self.workers = workers
        self.random = random.Random(0)
        self.shared = self.hashes(SHARED_BLOCKS)
        self.conversations = [
            self.shared + self.hashes(PROMPT_BLOCKS - 32) for _ in range(-(-blocks // (PROMPT_BLOCKS - 32)))
        ]

    def hashes(self, count: int) -> list[bytes]:
        return [self.random.randbytes(16) for _ in range(count)]

    def introductions(self) -> Iterator[bytes]:
        """Each worker's first frame."""
        half = self.workers // 2
        links = {f"prefill-{number}": 50e9 for number in range(half)}
        for role in ("prefill", "decode"):
            for number in range(half):
                info, held = registration(role, number), self.conversations[number::half]
                stored = {
                    "history": [each for blocks in held for each in blocks],
                    "window": [blocks[-1] for blocks in held] + self.shared[-1:],
                }
                status = m.Status(links=links if role == "decode" else {}, pace=m.Pace(0.09, 2e-5, 4e-11, 0))
                yield m.encode([replace(info, vocab_size=VOCAB_SIZE), m.CacheEvents(1, True, stored, {}), status])


def decide(router: Router, fleet: Fleet, prompt: Sequence[int], count: int) -> tuple[list[float], list[float]]:
    """Seconds to choose a decode worker and a rule, and then a prefill worker. Half the prompts are follow-ups."""
    under_way, placing, handing_off = deque(), [], []
    for number in range(count):
        known = fleet.random.choice(fleet.conversations) if number % 2 else fleet.shared
        hashes = known + fleet.hashes(PROMPT_BLOCKS - len(known))
        generation = Generation(prompt, Sampling(max_tokens=500))
        began = time.thread_time()
        request = router.submit(generation, hashes)
        placed = time.thread_time()
        assert request.decode
        cached = request.predicted_cached
        router.on_message(request.decode.link, m.Admitted(request.id, cached, {"history": []}, len(prompt), cached))
        placing.append(placed - began)
        handing_off.append(time.thread_time() - placed)
        under_way.append(request)
        if len(under_way) > UNDER_WAY:
            router.cancel(under_way.popleft())
    return placing, handing_off


def show(name: str, seconds: list[float]) -> None:
    median, p99 = percentiles(seconds, [50, 99])
    print(f"{name}: {median * 1e3:.2f} ms at the median, {p99 * 1e3:.2f} ms at p99, of {len(seconds)}")


def timed(work, repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats):
        began = time.process_time()  # a tokenizer has threads of its own
        work()
        seconds.append(time.process_time() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=1_000_000, help="distinct ones; each is on two workers")
    parser.add_argument("--decisions", type=int, default=2000)
    parser.add_argument("--tokenizer", help="a model whose tokenizer to time as well")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    shape = Request(0, PROMPT_TOKENS, 1, (0,))
    prompt = compact(Prompts(PROMPT_TOKENS).token_ids(shape))
    fleet = Fleet(arguments.workers, arguments.blocks)
    router = Router(load_config(overrides=["policy.type=adaptive"]), lambda link, message: None)
    for link, frame in enumerate(fleet.introductions()):
        for message in m.decode_to_router(frame):
            router.on_message(str(link).encode(), message)
    placing, handing_off = decide(router, fleet, prompt, arguments.decisions)
    show("decode worker and rule", placing)
    show("prefill worker", handing_off)
    show("both", [one + other for one, other in zip(placing, handing_off, strict=True)])
    show("losing a worker", timed(lambda: router.on_link_lost(router.members.of_role("prefill")[0].link), 8))
    show("hashing", timed(lambda: BlockHashes(prompt, SPEC.block_tokens, "").span(0, PROMPT_BLOCKS), 100))
    if arguments.tokenizer:
        tokenizer = load_model_text(model_folder(arguments.tokenizer, with_weights=False)).tokenizer
        text = Prompts(PROMPT_TOKENS).text(shape)
        show("tokenising", timed(lambda: tokenizer.encode(text), 10))


if __name__ == "__main__":
    main()
