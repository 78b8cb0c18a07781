"""The longest gap in a stream whose decode worker is killed or frozen: python -m benchmarks.pauses"""

import argparse
import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.lab import Lab


def longest_gap(lab: Lab, fault: str) -> float:
    arrivals = []
    with ExitStack() as stack:
        for event in lab.stream(list(range(10, 210)), max_tokens=100):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 5:
                victim = lab.component(next(worker["id"] for worker in lab.workers("decode") if worker["requests"]))
                victim.kill() if fault == "killed" else stack.enter_context(victim.frozen())
            served = event.get("baton")
    if not served or served["migrations"] != 1:
        raise RuntimeError(f"the stream did not move once: {event}")
    return max(after - before for before, after in itertools.pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    with tempfile.TemporaryDirectory() as logs, Lab(parser.parse_args().model, Path(logs)) as lab:
        for role in ("router", "decode", "decode"):
            lab.start(role)
        for fault in ("killed", "frozen"):
            gaps = []
            for _ in range(3):
                lab.restore()
                gaps.append(f"{longest_gap(lab, fault):.2f}")
            print(f"{fault}: {', '.join(gaps)} s, recomputation included")


if __name__ == "__main__":
    main()
