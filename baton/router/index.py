"""Which worker holds which blocks, as far as their event streams have told. It only ever predicts."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.cache.hashing import BlockHashes
from baton.cache.matching import match_prefix
from baton.cache.spec import CacheSpec
from baton.messages import CacheEvents


@dataclass
class _Stream:
    bit: int
    last_event: int = 0
    awaits_snapshot: bool = False
    # By group. Dictionaries and not sets, which the garbage collector would walk.
    blocks: defaultdict[str, dict[bytes, None]] = field(default_factory=lambda: defaultdict(dict))


class PrefixIndex:
    """Each block hash maps to a bit set of workers, so that one walk along a prompt matches it against all."""

    def __init__(self) -> None:
        self._holders: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        self._promised: dict[bytes, int] = {}
        self._streams: dict[str, _Stream] = {}
        self._workers: dict[int, str] = {}  # by their bit's length
        self._everyone = 0

    def add(self, worker: str) -> None:
        bit = ~self._everyone & (self._everyone + 1)
        self._everyone |= bit
        self._streams[worker], self._workers[bit.bit_length()] = _Stream(bit), worker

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
            _store(self._holders[group], hashes, stream)
            stream.blocks[group].update(dict.fromkeys(hashes))
        for group, hashes in events.evicted.items():
            _drop(self._holders[group], hashes, stream)
            blocks = stream.blocks[group]
            for block_hash in hashes:
                blocks.pop(block_hash, None)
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

    def cached_tokens(self, spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int) -> dict[str, int]:
        """For each worker that has any."""
        by_group, promised = self._holders, self._promised.get

        def holders(group: str, block_hash: bytes) -> int:
            return by_group[group].get(block_hash, 0) | promised(block_hash, 0)

        cached = {}
        for which, match in match_prefix(spec, hashes, length, prompt_length, holders, self._everyone):
            while which and match.cached:
                place = which.bit_length()
                cached[self._workers[place]] = match.cached
                which ^= 1 << place - 1
        return cached

    def _clear(self, stream: _Stream) -> None:
        for group, blocks in stream.blocks.items():
            _drop(self._holders[group], blocks, stream)
        stream.blocks.clear()


def _store(holders: dict[bytes, int], hashes: list[bytes], stream: _Stream) -> None:
    bit = stream.bit
    for block_hash in hashes:
        others = holders.get(block_hash)
        holders[block_hash] = others | bit if others else bit  # most blocks have one holder, and share its integer


def _drop(holders: dict[bytes, int], hashes: Iterable[bytes], stream: _Stream) -> None:
    others = ~stream.bit
    for block_hash in hashes:
        if remaining := holders.pop(block_hash, 0) & others:
            holders[block_hash] = remaining
