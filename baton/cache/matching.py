"""How much of a token list is cached. A worker asks about its own pools; the router, about many workers at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton.cache.hashing import BlockHashes
from baton.cache.spec import CacheSpec

Holders = Callable[[str, bytes], int]  # (group, block hash) -> a bit for each cache that has the block


class Match(NamedTuple):
    held: int  # history that need not be sent or rewritten
    resumable: int  # the longest prefix to continue from
    cached: int  # `resumable`, plus held rows that are recomputed only because of the replay tail


def match_prefix(
    spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int, holders: Holders, caches: int = 1
) -> Iterator[tuple[int, Match]]:
    """Partition `caches`, a bit set, by their match."""
    size = spec.block_tokens
    histories = [group.name for group in spec.groups if group.retention == "history"]
    windows = [group for group in spec.groups if group.retention == "window" and spec.is_shared(group)]

    holding = [caches]  # holding[n]: the caches with the first n blocks of history
    for index in range((length - 1) // size):
        remaining = holding[-1]
        for name in histories:
            remaining &= holders(name, hashes[index])
        if not remaining:
            break
        holding.append(remaining)
    by_held = [
        (blocks * size, exactly)
        for blocks, (these, longer) in enumerate(zip(holding, [*holding[1:], 0], strict=True))
        if (exactly := these & ~longer)
    ]

    longest = min(len(holding) - 1, spec.restart_limit(length, prompt_length) // size)
    for blocks in range(longest, -1, -1):
        resuming = holding[blocks] & caches
        for group in windows if resuming else ():
            for index in spec.needed(group, blocks * size):
                resuming &= holders(group.name, hashes[index])
        if resuming:
            for held, exactly in by_held:
                if resuming & exactly:
                    cached = min(held, blocks * size + spec.replay_tail) if blocks else 0
                    yield resuming & exactly, Match(held, blocks * size, cached)
            caches &= ~resuming
            if not caches:
                return
