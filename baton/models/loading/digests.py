"""Hashes of the tensors that a worker's ranks have read, by which workers are compared."""

import re
from typing import NamedTuple

import xxhash

from baton.errors import CheckpointError

EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


class TensorDigest(NamedTuple):
    """What one rank read of one tensor."""

    digest: bytes  # of what it read
    whole: bool
    sample: bytes  # the digest of a few stored bytes, which no layout changes


def merge_digests(by_rank: list[dict[str, TensorDigest]], layout: str) -> dict[str, str]:
    """A layer's experts share one key, with `*` for their number. Shards are comparable only within a layout."""
    names = sorted(set().union(*by_rank))
    sharded = {EXPERT_NUMBER.sub("*", name) for own in by_rank for name, reading in own.items() if not reading.whole}
    exact: dict[str, xxhash.xxh3_64] = {}
    sampled: dict[str, xxhash.xxh3_64] = {}
    for name in names:
        readings, key = [own[name] for own in by_rank if name in own], EXPERT_NUMBER.sub("*", name)
        if len({each.sample for each in readings}) > 1 or len({each.digest for each in readings if each.whole}) > 1:
            raise CheckpointError(f"tensor {name} differs between the copies of the checkpoint that the ranks read")
        sampled.setdefault(f"{key} (a sample)", xxhash.xxh3_64()).update(name.encode() + readings[0].sample)
        key, parts = (f"{key} (in shards for {layout})", readings) if key in sharded else (key, readings[:1])
        exact.setdefault(key, xxhash.xxh3_64()).update(name.encode() + b"".join(each.digest for each in parts))
    return {key: running.hexdigest() for key, running in (exact | sampled).items()}
