"""Which worker holds which blocks, as far as their event streams have told. It only ever predicts."""

from collections import defaultdict
from collections.abc import Iterator

from baton.cache.hashing import BlockHashes
from baton.cache.matching import match_prefix
from baton.cache.spec import CacheSpec
from baton.messages import CacheEvents


class PrefixIndex:
    """Each block hash maps to a bit set of workers, so that one walk along a prompt matches it against all."""

    def __init__(self) -> None:
        self._holders: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        self._bits: dict[str, int] = {}
        self._last_event: dict[str, int] = {}
        self._awaiting_snapshot: set[str] = set()

    def add(self, worker: str) -> None:
        taken = sum(self._bits.values())
        self._bits[worker] = ~taken & (taken + 1)
        self._last_event[worker] = 0

    def remove(self, worker: str) -> None:
        self._clear(self._bits.pop(worker))
        del self._last_event[worker]
        self._awaiting_snapshot.discard(worker)

    def apply(self, worker: str, events: CacheEvents) -> bool:
        """Returns True, once for each gap, if the worker must be asked for a snapshot."""
        if events.number <= self._last_event[worker]:
            return False
        gap = events.number > self._last_event[worker] + 1
        self._last_event[worker] = events.number
        bit = self._bits[worker]
        if events.snapshot:
            self._clear(bit)
            self._awaiting_snapshot.discard(worker)
        for group, hashes in events.stored.items():
            holders = self._holders[group]
            for block_hash in hashes:
                holders[block_hash] = holders.get(block_hash, 0) | bit
        for group, hashes in events.evicted.items():
            _drop(self._holders[group], hashes, bit)
        if gap and not events.snapshot and worker not in self._awaiting_snapshot:
            self._awaiting_snapshot.add(worker)
            return True
        return False

    def cached_tokens(
        self, spec: CacheSpec, hashes: BlockHashes, length: int, prompt_length: int, workers: list[str]
    ) -> Iterator[int]:
        """For each of `workers`, in order."""

        def holders(group: str, block_hash: bytes) -> int:
            return self._holders[group].get(block_hash, 0)

        bits = [self._bits[worker] for worker in workers]
        matches = list(match_prefix(spec, hashes, length, prompt_length, holders, sum(bits)))
        return (next(match.cached for which, match in matches if which & bit) for bit in bits)

    def _clear(self, bit: int) -> None:
        for holders in self._holders.values():
            _drop(holders, [block_hash for block_hash, bits in holders.items() if bits & bit], bit)


def _drop(holders: dict[bytes, int], hashes: list[bytes], bit: int) -> None:
    for block_hash in hashes:
        if remaining := holders.pop(block_hash, 0) & ~bit:
            holders[block_hash] = remaining
