"""Runs seeded clusters under faults: python -m tests.simulation --requests 1000000

To replay a failure: python -m tests.simulation --seed SEED --requests 1 --verbose
"""

import argparse
import logging
import time
from collections import Counter
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.simulation.storage import numbered_names
from tests.simulation.world import World


def simulate(first_seed, requests):
    """Returns what happened, by kind, and a digest of every answer and its time."""
    counts, digest = Counter(), 0
    while counts["accepted"] < requests:
        with TemporaryDirectory() as folder, patch("secrets.token_hex", numbered_names()):
            world = World(seed := first_seed + counts["seeds"], folder)
            try:
                world.run()
            except Exception as error:
                error.add_note(f"with seed {seed} at {world.timeline.now:.4f} s, after {counts['accepted']:,} requests")
                raise
        counts.update(world.counts, seeds=1)
        digest = hash((digest, world.clients.digest))
    return counts, digest


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="the first; each has about 250 requests")
    parser.add_argument("--requests", type=int, default=10_000, help="go on until this many have been accepted")
    parser.add_argument("--verbose", action="store_true", help="show the routers' and workers' logs")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO if arguments.verbose else logging.CRITICAL)
    counts, digest = simulate(arguments.seed, arguments.requests)
    for name, amount in sorted(counts.items()):
        print(f"{amount:>10,} {name}")
    print(f"digest {digest}\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
