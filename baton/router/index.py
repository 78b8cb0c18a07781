"""Which worker or tier holds which blocks, as far as their event streams have told. It only ever predicts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import repeat
from operator import or_
from typing import NamedTuple

from baton.cache.hashing import BlockHashes
from baton.cache.matching import Match, match_prefix
from baton.cache.spec import CacheSpec
from baton.messages import CacheEvents, TierEvents


class Cached(NamedTuple):
    """How many tokens of a prompt each worker has."""

    usual: int
    others: dict[str, int]

    def on(self, worker: str) -> int:
        return self.others.get(worker, self.usual)


@dataclass
class _Stream:
    bit: int
    last_event: int = 0
    awaits_snapshot: bool = False
    readers: int = 0  # of a tier: the bits of the workers that can restore from it
    # By group. Dictionaries and not sets, which the garbage collector would walk.
    blocks: defaultdict[str, dict[bytes, None]] = field(default_factory=lambda: defaultdict(dict))


class PrefixIndex:
    """Each block hash maps to a bit set of workers, so that one walk along a prompt matches it against all.

    A tier has a bit too, and one only, however many workers share it.
    """

    def __init__(self) -> None:
        self._holders: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        self._promised: dict[bytes, int] = {}
        self._streams: dict[str, _Stream] = {}
        self._workers: dict[int, str] = {}  # by their bit's length
        self._tiers: dict[str, _Stream] = {}
        self._everyone = self._tier_bits = 0
        self._with_readers = lru_cache(4096)(self._add_readers)

    def add(self, worker: str) -> None:
        bit = self._free_bit()
        self._everyone |= bit
        self._streams[worker], self._workers[bit.bit_length()] = _Stream(bit), worker

    def share_tier(self, store: str, workers: list[str]) -> None:
        """Say who reads a tier. With nobody, it is forgotten."""
        if store not in self._tiers:
            self._tiers[store] = _Stream(self._free_bit())
        tier = self._tiers[store]
        tier.readers = sum(self._streams[worker].bit for worker in workers)
        self._tier_bits |= tier.bit
        if not workers:
            self._clear(self._tiers.pop(store))
            self._tier_bits &= ~tier.bit
        self._with_readers.cache_clear()

    def apply_to_tier(self, events: TierEvents) -> None:
        tier, group = self._tiers[events.store], events.group
        if events.are_stored:
            self._record(tier, group, events.hashes)
        else:
            self._erase(tier, group, events.hashes)

    def remove(self, worker: str) -> None:
        stream = self._streams.pop(worker)
        self._everyone &= ~stream.bit
        del self._workers[stream.bit.bit_length()]
        self._clear(stream)
        _drop(self._promised, [block_hash for block_hash, bits in self._promised.items() if bits & stream.bit], stream)

    def apply(self, worker: str, events: CacheEvents) -> bool:
        """Returns True, once for each gap, if the worker must be asked for a snapshot."""
        stream = self._streams[worker]
        if events.number <= stream.last_event:
            return False
        gap = events.number > stream.last_event + 1
        stream.last_event = events.number
        if events.snapshot:
            self._clear(stream)
            stream.awaits_snapshot = False
        for group, hashes in events.stored.items():
            self._record(stream, group, hashes)
        for group, hashes in events.evicted.items():
            self._erase(stream, group, hashes)
        if gap and not events.snapshot and not stream.awaits_snapshot:
            stream.awaits_snapshot = True
            return True
        return False

    def promise(self, worker: str, hashes: list[bytes]) -> None:
        """Count blocks that a worker is about to compute as held, so that prompts which share them follow."""
        _store(self._promised, hashes, self._streams[worker])

    def retract(self, worker: str, hashes: list[bytes]) -> None:
        if stream := self._streams.get(worker):
            _drop(self._promised, hashes, stream)

    def match_on(self, worker: str, spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int) -> Match:
        """What its pools hold now, and so could lend."""
        return next(match_prefix(spec, hashes, length, prompt_length, self._held, self._streams[worker].bit))[1]

    def cached_tokens(
        self, spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int, *, with_tiers: bool = False
    ) -> Cached:
        def holders(group: str, blocks: list[bytes]) -> Iterator[int]:
            held = map(self._with_readers, self._held(group, blocks)) if with_tiers else self._held(group, blocks)
            if self._promised.keys().isdisjoint(blocks):
                return held
            return map(or_, held, map(self._promised.get, blocks, repeat(0)))

        matches = match_prefix(spec, hashes, length, prompt_length, holders, self._everyone)
        parts = sorted((which.bit_count(), which, match.cached) for which, match in matches)
        usual, others = parts.pop()[2] if parts else 0, {}
        for _, which, cached in parts:
            while which:
                place = which.bit_length()
                others[self._workers[place]] = cached
                which ^= 1 << place - 1
        return Cached(usual, others)

    @property
    def has_stored_blocks(self) -> bool:
        return any(any(tier.blocks.values()) for tier in self._tiers.values())

    def _held(self, group: str, blocks: list[bytes]) -> Iterator[int]:
        return map(self._holders[group].get, blocks, repeat(0))

    def _add_readers(self, bits: int) -> int:
        return reduce(or_, (tier.readers for tier in self._tiers.values() if bits & tier.bit), bits)

    def _free_bit(self) -> int:
        taken = self._everyone | self._tier_bits
        return ~taken & (taken + 1)

    def _record(self, stream: _Stream, group: str, hashes: list[bytes]) -> None:
        _store(self._holders[group], hashes, stream)
        stream.blocks[group].update(dict.fromkeys(hashes))

    def _erase(self, stream: _Stream, group: str, hashes: list[bytes]) -> None:
        _drop(self._holders[group], hashes, stream)
        blocks = stream.blocks[group]
        for block_hash in hashes:
            blocks.pop(block_hash, None)

    def _clear(self, stream: _Stream) -> None:
        for group, blocks in stream.blocks.items():
            _drop(self._holders[group], blocks, stream)
        stream.blocks.clear()


def _store(holders: dict[bytes, int], hashes: list[bytes], stream: _Stream) -> None:
    """Blocks with the same holders share one integer, which saves memory, and cache misses in a walk."""
    before = list(map(holders.get, hashes, repeat(0)))
    after = {bits: bits | stream.bit for bits in set(before)}
    holders.update(zip(hashes, map(after.__getitem__, before), strict=True))


def _drop(holders: dict[bytes, int], hashes: Iterable[bytes], stream: _Stream) -> None:
    others = ~stream.bit
    for block_hash in hashes:
        if remaining := holders.pop(block_hash, 0) & others:
            holders[block_hash] = remaining
