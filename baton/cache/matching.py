"""How much of a token list is cached. A worker asks about its own pools; the router, about many workers at once."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import groupby
from operator import and_
from typing import NamedTuple

from baton.cache.hashing import BlockHashes
from baton.cache.spec import CacheSpec

# (group, block hashes) -> for each block, a bit for each cache that has it. Lazily, since a walk may stop early.
Holders = Callable[[str, list[bytes]], Iterable[int]]


class Match(NamedTuple):
    held: int  # the tokens whose history is cached, and so need not be sent or rewritten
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

    known = hashes.span(0, (length - 1) // size)
    with_history = holders(histories[0], known)
    for name in histories[1:]:
        with_history = map(and_, with_history, holders(name, known))
    # holding[n]: the caches with the first n blocks of history
    holding = [caches]
    for these, alike in groupby(with_history):
        if not (still := holding[-1] & these):
            break
        holding += [still] * len(list(alike))
    by_held, longer, blocks = [], 0, len(holding) - 1
    for these, run in groupby(reversed(holding)):
        by_held.append((blocks * size, these & ~longer))
        longer, blocks = these, blocks - len(list(run))

    limit = spec.restart_limit(length, prompt_length)
    blocks = limit // size + 1
    while caches:
        blocks = min(blocks - 1, next(held for held, exactly in by_held if exactly & caches) // size)
        resuming = 0 if hashes.splits_image(blocks * size) else holding[blocks] & caches
        for group in windows if resuming else ():
            needed = known[spec.needed(group, blocks * size).start : blocks]
            resuming = reduce(and_, holders(group.name, needed), resuming)
        for held, exactly in by_held if resuming else ():
            if resuming & exactly:
                yield resuming & exactly, _best_match(spec, held, blocks * size, limit)
        caches &= ~resuming


def _best_match(spec: CacheSpec, held: int, with_windows: int, limit: int) -> Match:
    """Resume where the windows are cached, unless the model can rebuild them at a later position for less work."""
    hit = min(held, limit)
    floor = (hit - spec.rebuild_tokens) // spec.block_tokens * spec.block_tokens
    if spec.rebuild_tokens and floor - spec.rebuild_lead > with_windows:
        return Match(held, floor - spec.rebuild_lead, min(held, hit + spec.replay_tail), floor)
    return Match(held, with_windows, min(held, with_windows + spec.replay_tail) if with_windows else 0)
