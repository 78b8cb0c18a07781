"""What host memory and a folder have in common: packs of verified blocks, of which the least recently used go first."""

import heapq
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import compress, count, groupby, repeat
from typing import Any, NamedTuple

import numpy as np
import xxhash
from msgspec import Struct

from baton.cache.hashing import HASH_BYTES
from baton.cache.spec import CacheSpec
from baton.kv_transfer.staging import Rows
from baton.messages import TierEvents, TierStatus

logger = logging.getLogger(__name__)
MOST_IN_A_PACK = 4096
READERS = 3
_PACKS_AT_LEAST = 16  # in a full tier, so that evicting one never empties it
_UPKEEP_INTERVAL_S = 0.2
_USES_REMEMBERED = 1024  # between two rounds of upkeep

Submit = Callable[[Callable[[], Any]], Future[Any]]


class Threads(NamedTuple):
    """Where a tier's work runs. The engine's thread only ever looks hashes up."""

    keeper: Submit  # one job at a time; only these change what the tier holds
    readers: Submit
    clock: Callable[[], float]  # the time of day, as in a file's modification time


class Pack(Struct, gc=False):
    """Blocks of one group that were written together, and are evicted together."""

    group: str
    hashes: bytes  # of each block, end to end
    checksums: bytes  # likewise, as little-endian uint64
    size: int
    used: float
    content: Any  # what the tier needs to find the blocks


class DamagedError(Exception):
    """A block is not what its name says."""


class Tier(ABC):
    def __init__(self, name: str, spec: CacheSpec, namespace: bytes, capacity: int, threads: Threads) -> None:
        self.name = name
        self.store = ""  # its name in the cluster; empty until it is open
        self.capacity = capacity
        self.block_bytes = {group.name: spec.block_bytes(group) for group in spec.groups if spec.is_shared(group)}
        self.events: deque[TierEvents] = deque()
        self._namespace = namespace
        self._threads = threads
        self._packs: dict[int, Pack] = {}
        # By group and hash: the pack's number * MOST_IN_A_PACK + the block's row. The collector does not walk integers.
        self._places: dict[str, dict[bytes, int]] = {group: {} for group in self.block_bytes}
        self._by_age: list[tuple[float, int]] = []  # a heap; an entry is checked against the pack's latest use
        self._numbers = count()
        self._uses: deque[tuple[str, list[bytes]]] = deque(maxlen=_USES_REMEMBERED)
        self._damaged: list[int] = []  # the numbers of packs
        self._upkeep: Future[None] | None = None
        self._flushing: Future[None] | None = None
        self._upkeep_at = 0.0
        self._is_reported = False
        self._used_bytes = self.read_bytes = self.written_bytes = 0
        self._failures: dict[str, int] = {}

    def has(self, group: str, hashes: list[bytes]) -> Iterator[bool]:
        if self._flushing and not self._flushing.done():
            return repeat(False, len(hashes))
        if self._damaged:  # until the keeper has evicted them, which a hung disk may never let it
            bad, places = set(self._damaged), self._places[group]
            return ((place := places.get(each)) is not None and place // MOST_IN_A_PACK not in bad for each in hashes)
        return map(self._places[group].__contains__, hashes)

    def most_in_a_pack(self, group: str) -> int:
        """0 if even one block is larger than the tier."""
        size = self.block_bytes[group]
        return min(MOST_IN_A_PACK, max(int(size < self.capacity), self.capacity // _PACKS_AT_LEAST // size))

    def note_use(self, group: str, hashes: list[bytes]) -> None:
        self._uses.append((group, hashes))

    def write(self, group: str, hashes: list[bytes], rows: Rows, are_sound: list[bool]) -> Future[int]:
        """Keeps the sound rows. All are in use until the future is done, which gives the bytes stored."""
        return self._threads.keeper(partial(self._write, group, hashes, rows, are_sound))

    def read(self, group: str, hashes: list[bytes], rows: Rows) -> Future[None]:
        """Unless the future has an error, `rows` then holds exactly what was written under these hashes."""
        return self._threads.readers(partial(self._read, group, hashes, rows))

    def flush(self) -> Future[None]:
        """Its blocks are misses from now on, though deleting many files can take minutes."""
        self._flushing = self._threads.keeper(self._flush)
        return self._flushing

    def report(self) -> None:
        """From now on, `events` gets all that the tier holds, and then its changes."""
        self._threads.keeper(self._report)

    def advance(self) -> None:
        """Start a round of upkeep, if one is due."""
        if self._upkeep and self._upkeep.done():
            upkeep, self._upkeep = self._upkeep, None
            if upkeep.exception():
                self.count_failure("upkeep_failed", upkeep.exception())
        if not self._upkeep and abs((now := self._threads.clock()) - self._upkeep_at) > _UPKEEP_INTERVAL_S:
            self._upkeep, self._upkeep_at = self._threads.keeper(self._keep_up), now

    def count_failure(self, reason: str, error: BaseException | None = None) -> None:
        if reason not in self._failures and error:
            logger.warning("the %s tier: %s (%s); further such failures are only counted", self.name, reason, error)
        self._failures = self._failures | {reason: self._failures.get(reason, 0) + 1}

    def status(self) -> TierStatus:
        blocks = sum(map(len, self._places.values()))
        return TierStatus(self.store, blocks, self._used_bytes, self.read_bytes, self.written_bytes, self._failures)

    @abstractmethod
    def _store(self, group: str, hashes: bytes, checksums: bytes, rows: Rows) -> None:
        """Make room for these blocks, keep them, and `_add` their pack."""

    @abstractmethod
    def _load(self, pack: Pack, first: int, rows: Rows) -> None:
        """Copy the pack's blocks from `first` on, unverified."""

    def _keep_up(self) -> None:
        while self._damaged:
            if self._damaged[0] in self._packs:
                self._evict(self._damaged[0])
            del self._damaged[0]
        while self._uses:
            group, hashes = self._uses.popleft()
            places = [place for place in map(self._places[group].get, hashes) if place is not None]
            for number in dict.fromkeys(place // MOST_IN_A_PACK for place in places):
                self._touch(self._packs[number])

    def _touch(self, pack: Pack) -> None:
        pack.used = self._threads.clock()

    def _last_use(self, pack: Pack) -> float:
        return pack.used

    def _write(self, group: str, hashes: list[bytes], rows: Rows, are_sound: list[bool]) -> int:
        self._keep_up()
        are_new = [
            is_sound and not is_held for is_sound, is_held in zip(are_sound, self.has(group, hashes), strict=True)
        ]
        if not all(are_new):
            hashes, rows = list(compress(hashes, are_new)), rows[are_new]
        if hashes:
            self._store(group, b"".join(hashes), self._checksums(group, hashes, rows), rows)
        return rows.size

    def _read(self, group: str, hashes: list[bytes], rows: Rows) -> None:
        places, start = [self._places[group][block_hash] for block_hash in hashes], 0
        # Consecutive rows of one pack are one read.
        for _, run in groupby(enumerate(places), lambda each: (each[1] // MOST_IN_A_PACK, each[1] - each[0])):
            (number, first), stop = divmod(places[start], MOST_IN_A_PACK), start + len(list(run))
            pack, part = self._packs[number], rows[start:stop]
            try:
                self._load(pack, first, part)
                if self._checksums(group, hashes[start:stop], part) != pack.checksums[8 * first :][: 8 * len(part)]:
                    raise DamagedError("a block does not match its checksum")
            except (DamagedError, OSError):
                self._damaged.append(number)
                raise
            start = stop

    def _checksums(self, group: str, hashes: list[bytes], rows: Rows) -> bytes:
        """Each is seeded with its block's whole name, so that no block passes for another."""
        seeds = (xxhash.xxh3_64_intdigest(self._namespace + each + group.encode()) for each in hashes)
        sums = [xxhash.xxh3_64_intdigest(row.data, seed) for row, seed in zip(rows, seeds, strict=True)]
        return np.array(sums, "<u8").tobytes()

    def _add(self, pack: Pack) -> int:
        number = next(self._numbers)
        self._packs[number] = pack
        self._used_bytes += pack.size
        heapq.heappush(self._by_age, (pack.used, number))
        if hashes := _split(pack.hashes):
            self._places[pack.group].update(zip(hashes, count(number * MOST_IN_A_PACK)))
            self._announce(pack.group, hashes, are_stored=True)
        return number

    def _forget(self, number: int) -> Pack:
        pack = self._packs.pop(number)
        self._used_bytes -= pack.size
        places = self._places.get(pack.group, {})
        if lost := [each for each in _split(pack.hashes) if places.get(each, -1) // MOST_IN_A_PACK == number]:
            for block_hash in lost:
                places.pop(block_hash, None)
            self._announce(pack.group, lost, are_stored=False)
        return pack

    def _evict(self, number: int) -> None:
        self._forget(number)

    def _make_room(self, size: int, unused_since: float = -np.inf) -> None:
        """Also evicts the packs that were last used before `unused_since`."""
        while self._by_age and (self._used_bytes + size > self.capacity or self._by_age[0][0] < unused_since):
            listed, number = heapq.heappop(self._by_age)
            if pack := self._packs.get(number):
                if (used := self._last_use(pack)) > listed:
                    heapq.heappush(self._by_age, (used, number))
                else:
                    self._evict(number)

    def _flush(self) -> None:
        for number in list(self._packs):
            self._evict(number)

    def _report(self) -> None:
        self._is_reported = True
        for pack in self._packs.values():
            if pack.hashes:
                self._announce(pack.group, _split(pack.hashes), are_stored=True)

    def _announce(self, group: str, hashes: list[bytes], *, are_stored: bool) -> None:
        if self._is_reported:
            self.events.append(TierEvents(self.store, group, hashes, are_stored))


def _split(hashes: bytes) -> list[bytes]:
    return [hashes[start : start + HASH_BYTES] for start in range(0, len(hashes), HASH_BYTES)]
