"""Fills reserved blocks from a worker's tiers, where that is quicker than computing them."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from baton.cache.manager import BlockIndices, BlockNames, BlockTable, CacheManager
from baton.cache.matching import Match
from baton.kv_transfer.staging import Checksums, Rows, Staging
from baton.kv_transfer.tiers.tier import READERS, DamagedError, Tier

_SMALLEST_READ_BYTES = 1 << 20  # a smaller read takes about as long
_READS_REMEMBERED = 16
_ENOUGH_S = 0.1  # of reading; less would mostly time how long a thread waited for a core
_LAPSE_S = 30.0  # a speed that keeps reads away from a tier would never be corrected


class Loaded(NamedTuple):
    key: int
    is_verified: bool


@dataclass
class _Restore:
    key: int
    timeout_s: float  # for each read
    deadline: float  # for them all
    tier: Tier | None = None  # the slowest that it reads
    parcels: int = 0  # that have yet to arrive


@dataclass
class _Parcel:
    restore: _Restore
    group: str
    hashes: list[bytes]
    blocks: list[int]


@dataclass
class _Read:
    parcel: _Parcel
    buffer: Rows
    rows: Rows
    future: Future[None]
    deadline: float
    upload: tuple[int, Checksums] | None = None  # with its slot
    is_hung: bool = False  # it has timed out, but cannot be cancelled


class _Lane:
    """The reads from one tier. Each tier has buffers of its own, so that a hung one holds up no other."""

    def __init__(self, tier: Tier, staging: Staging) -> None:
        self.tier = tier
        self.buffers = [staging.host_buffer() for _ in range(READERS)]
        self.queue: deque[_Parcel] = deque()
        self.reads: list[_Read] = []
        self._bytes = self._seconds = 0.0
        self._last_end = -math.inf

    @property
    def is_hung(self) -> bool:
        return any(read.is_hung for read in self.reads)

    def byte_s(self, now: float) -> float:
        """0 until measured."""
        is_measured = self._seconds >= _ENOUGH_S and now < self._last_end + _LAPSE_S
        return self._seconds / self._bytes if is_measured else 0.0

    def measure(self, size: int, began: float, now: float) -> None:
        """Reads overlap, so each counts only the time since the one before it ended."""
        kept = 1 - 1 / _READS_REMEMBERED if began < self._last_end + _LAPSE_S else 0
        self._bytes = kept * self._bytes + max(size, _SMALLEST_READ_BYTES)
        self._seconds = kept * self._seconds + max(0.0, now - max(began, self._last_end))
        self._last_end = now


class TierSource:
    """Nothing here publishes a block: that waits until the whole restore has been verified."""

    def __init__(self, tiers: list[Tier], cache: CacheManager, staging: Staging, clock: Callable[[], float]) -> None:
        """`tiers` has the fastest first."""
        self._lanes = [_Lane(tier, staging) for tier in tiers]
        self._cache = cache
        self._staging = staging
        self._clock = clock
        self._restores: dict[int, _Restore] = {}
        self._outcomes: list[Loaded] = []

    @property
    def busy(self) -> bool:
        return bool(self._restores) or any(read.upload for lane in self._lanes for read in lane.reads)

    @property
    def byte_s(self) -> float:
        """Of the slowest tier."""
        return max((lane.byte_s(self._clock()) for lane in self._lanes), default=0.0)

    def find(self, table: BlockTable, own: Match, compute_s: Callable[[Match], float]) -> Match | None:
        """A better match than the pools' `own`, if loading it takes less than `compute_s` of it."""
        lanes = [lane for lane in self._lanes if not lane.is_hung]
        while lanes:
            match = self._cache.match(table, [lane.tier.has for lane in lanes])
            table.fork = max(table.fork, match.held)
            if match.resumable <= own.resumable:
                break
            if self._load_s(lanes, table, match) < compute_s(match):
                return match
            lanes.pop()
        return None

    def start(self, key: int, table: BlockTable, wanted: BlockIndices, worth_s: float, timeout_s: float) -> None:
        """It is given up after `worth_s`, or when one read has taken `timeout_s`."""
        restore = self._restores[key] = _Restore(key, min(worth_s, timeout_s), self._clock() + worth_s)
        names = {group: {index: table.hashes[index] for index in indices} for group, indices in wanted.items()}
        shares = _share_out([lane for lane in self._lanes if not lane.is_hung], names)
        if sum(len(indices) for _, _, indices in shares) < sum(map(len, wanted.values())) or not shares:
            self._end(restore, is_verified=False)  # evicted since the match
            return
        restore.tier = max((lane for lane, _, _ in shares), key=self._lanes.index).tier
        for lane, group, indices in shares:
            most = self._staging.blocks_within(group, self._staging.slot_bytes)
            for part in (indices[start : start + most] for start in range(0, len(indices), most)):
                hashes, blocks = [names[group][i] for i in part], [table.blocks[group][i] for i in part]
                lane.queue.append(_Parcel(restore, group, hashes, blocks))
                lane.tier.note_use(group, hashes)
                restore.parcels += 1

    def cancel(self, key: int) -> None:
        """A parcel on its way keeps its buffer until its read ends, and its blocks until its upload does."""
        self._restores.pop(key, None)
        self._outcomes = [each for each in self._outcomes if each.key != key]

    def advance(self) -> list[Loaded]:
        for lane in self._lanes:
            if lane.reads:
                lane.reads = [read for read in lane.reads if not self._settle(lane, read)]
            while lane.queue and (lane.buffers or lane.is_hung):
                if not self._is_wanted(parcel := lane.queue.popleft()):
                    continue
                if lane.is_hung:
                    self._fail(lane, parcel, "read_timed_out")
                else:
                    self._start_read(lane, parcel)
        for restore in [each for each in self._restores.values() if self._clock() > each.deadline]:
            assert restore.tier
            restore.tier.count_failure("too_slow")
            self._end(restore, is_verified=False)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _load_s(self, lanes: list[_Lane], table: BlockTable, match: Match) -> float:
        now = self._clock()
        return sum(
            max(len(indices) * lane.tier.block_bytes[group], _SMALLEST_READ_BYTES) * lane.byte_s(now)
            for lane, group, indices in _share_out(lanes, self._cache.missing(table, match))
        )

    def _start_read(self, lane: _Lane, parcel: _Parcel) -> None:
        buffer, size, began = lane.buffers.pop(), lane.tier.block_bytes[parcel.group], self._clock()
        rows = buffer[: len(parcel.blocks) * size].reshape(-1, size)
        future = lane.tier.read(parcel.group, parcel.hashes, rows)
        # On the reader's thread, since this one may be in the middle of a step.
        future.add_done_callback(lambda _: lane.measure(rows.size, began, self._clock()))
        lane.reads.append(_Read(parcel, buffer, rows, future, began + parcel.restore.timeout_s))

    def _settle(self, lane: _Lane, read: _Read) -> bool:
        """Move a read on as far as it can go. Returns whether it is finished with."""
        parcel = read.parcel
        if not read.future.done():
            if not read.is_hung and self._clock() > read.deadline:
                read.is_hung = True
                self._fail(lane, parcel, "read_timed_out", TimeoutError("it is not used until that read ends"))
            return False
        if error := read.future.exception():
            is_gone = isinstance(error, KeyError | FileNotFoundError)
            reason = "damaged" if isinstance(error, DamagedError) else "evicted" if is_gone else "read_failed"
            self._fail(lane, parcel, reason, None if is_gone else error)
        elif not read.upload and self._is_wanted(parcel):
            if (slot := self._staging.lease("tiers")) is None:
                if self._clock() <= read.deadline:
                    return False
                self._fail(lane, parcel, "no_staging")  # stalled peers hold every slot
            else:
                read.upload = slot, self._staging.upload(slot, parcel.group, parcel.blocks, read.rows)
                self._cache.pin({parcel.group: parcel.blocks})
        if read.upload:
            slot, copy = read.upload
            if not copy.ready():
                return False
            self._staging.give_back(slot)
            self._cache.unpin({parcel.group: parcel.blocks})
            lane.tier.read_bytes += read.rows.size
            parcel.restore.parcels -= 1
            if not parcel.restore.parcels and self._is_wanted(parcel):
                self._end(parcel.restore, is_verified=True)
        lane.buffers.append(read.buffer)
        return True

    def _is_wanted(self, parcel: _Parcel) -> bool:
        return self._restores.get(parcel.restore.key) is parcel.restore

    def _fail(self, lane: _Lane, parcel: _Parcel, reason: str, error: BaseException | None = None) -> None:
        lane.tier.count_failure(reason, error)
        if self._is_wanted(parcel):
            self._end(parcel.restore, is_verified=False)

    def _end(self, restore: _Restore, *, is_verified: bool) -> None:
        del self._restores[restore.key]
        self._outcomes.append(Loaded(restore.key, is_verified))


def _share_out(lanes: list[_Lane], names: BlockNames) -> list[tuple[_Lane, str, list[int]]]:
    """Each block goes to the first lane that has it."""
    shares = []
    for group, left in names.items():
        for lane in lanes:
            are_held = dict(zip(left, lane.tier.has(group, list(left.values())), strict=True))
            if held := [index for index in left if are_held[index]]:
                shares.append((lane, group, held))
                left = {index: each for index, each in left.items() if not are_held[index]}
    return shares
