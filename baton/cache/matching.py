"""How much of a token list is cached. A worker asks about its own pools; the router, about many workers at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton.cache.hashing import BlockHashes
from baton.cache.spec import CacheSpec

Holders = Callable[[str, bytes], int]  # (group, block hash) -> a bit for each cache that has the block


class Match(NamedTuple):
    held: int  # history that need not be sent or rewritten
    resumable: int  # the position to continue from
    cached: int  # `resumable`, plus held rows that are recomputed only to replay or rebuild windows
    window_floor: int = 0  # if set, the windows were not cached, and are rebuilt from here


NO_MATCH = Match(0, 0, 0)


def match_prefix(
    spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int, holders: Holders, caches: int = 1
) -> Iterator[tuple[int, Match]]:
    """Partition `caches`, a bit set, by their match."""
    size = spec.block_tokens
    histories = [group.name for group in spec.groups if group.retention == "history"]
    windows = [group for group in spec.groups if group.retention == "window" and spec.is_shared(group)]

    holding = [caches]  # holding[n]: the caches with the first n blocks of history
    remaining = caches
    for block_hash in hashes.span(0, (length - 1) // size):
        for name in histories:
            remaining &= holders(name, block_hash)
        if not remaining:
            break
        holding.append(remaining)
    by_held = [
        (blocks * size, exactly)
        for blocks, (these, longer) in enumerate(zip(holding, [*holding[1:], 0], strict=True))
        if (exactly := these & ~longer)
    ]

    limit = spec.restart_limit(length, prompt_length)
    for blocks in range(min(len(holding) - 1, limit // size), -1, -1):
        resuming = 0 if hashes.splits_image(blocks * size) else holding[blocks] & caches
        for group in windows if resuming else ():
            for index in spec.needed(group, blocks * size):
                resuming &= holders(group.name, hashes[index])
        if resuming:
            for held, exactly in by_held:
                if resuming & exactly:
                    yield resuming & exactly, _best_match(spec, held, blocks * size, limit)
            caches &= ~resuming
            if not caches:
                return


def _best_match(spec: CacheSpec, held: int, with_windows: int, limit: int) -> Match:
    """Continue where the windows are cached, unless rebuilding them further on is allowed and shorter."""
    hit = min(held, limit)
    floor = (hit - spec.rebuild_tokens) // spec.block_tokens * spec.block_tokens
    if spec.rebuild_tokens and floor - spec.rebuild_lead > with_windows:
        return Match(held, floor - spec.rebuild_lead, min(held, hit + spec.replay_tail), floor)
    return Match(held, with_windows, min(held, with_windows + spec.replay_tail) if with_windows else 0)
