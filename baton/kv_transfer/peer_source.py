"""Pulls offered parcels into staging, unpacks them into reserved blocks and verifies them."""

import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from baton.cache.manager import BlockIndices, BlockTable, CacheManager
from baton.engine.runner.copies import Download
from baton.kv_transfer.reader import Reader
from baton.kv_transfer.staging import Blocks, Staging
from baton.messages import Acknowledge, Offer
from baton.sampling import Sample


class Delivered(NamedTuple):
    request: int
    first_token: Sample | None
    size: int


class Failed(NamedTuple):
    request: int
    reason: str


@dataclass
class _Delivery:
    request: int
    peer: str
    missing: dict[str, dict[int, int]]  # by group: index -> reserved block, for those not yet offered
    offers: deque[Offer]
    unverified: int = 0
    size: int = 0
    last: Offer | None = None


@dataclass
class _Parcel:
    offer: Offer
    peer: str
    blocks: Blocks
    slot: int
    size: int
    deadline: float
    read: Future[float]
    checksums: Download | None = None


class Receiver:
    """Nothing here publishes a block: that waits until the whole hand-off has been delivered."""

    def __init__(self, cache: CacheManager, staging: Staging, reader: Reader, timeout_s: float) -> None:
        self._cache = cache
        self._staging = staging
        self._reader = reader
        self._timeout_s = timeout_s
        self._deliveries: dict[int, _Delivery] = {}
        self._parcels: list[_Parcel] = []
        self._outcomes: list[Acknowledge | Delivered | Failed] = []

    @property
    def busy(self) -> bool:
        return bool(self._parcels)

    def expect(self, transfer: int, request: int, peer: str, holding: BlockTable, wanted: BlockIndices) -> None:
        self.cancel(request)
        missing = {name: {index: holding.blocks[name][index] for index in indices} for name, indices in wanted.items()}
        self._deliveries[transfer] = _Delivery(request, peer, missing, deque())

    def offer(self, offer: Offer) -> None:
        if offer.transfer in self._deliveries:
            self._deliveries[offer.transfer].offers.append(offer)

    def cancel(self, request: int) -> None:
        """A parcel in flight keeps its slot until its read ends, and its blocks until its unpacking does."""
        self._deliveries = {key: each for key, each in self._deliveries.items() if each.request != request}

    def advance(self) -> list[Acknowledge | Delivered | Failed]:
        self._parcels = [parcel for parcel in self._parcels if not self._settle(parcel)]
        for transfer, delivery in list(self._deliveries.items()):
            while delivery.offers and transfer in self._deliveries:
                if (slot := self._staging.lease(delivery.peer)) is None:
                    break
                self._fetch(delivery, delivery.offers.popleft(), slot)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _fetch(self, delivery: _Delivery, offer: Offer, slot: int) -> None:
        try:
            blocks = {
                name: [delivery.missing[name].pop(index) for index in each] for name, each in offer.blocks.items()
            }
        except KeyError:
            blocks = {}
        size = sum(self._staging.segment_bytes(name, len(ids)) for name, ids in blocks.items())
        ends_early = offer.last and any(delivery.missing.values())
        if offer.checksums[-1:] != [offer.header_checksum()] or ends_early or not 0 < size <= self._staging.slot_bytes:
            self._staging.give_back(slot)
            self._fail(offer.transfer, "bad_offer")
            return
        delivery.unverified += 1
        delivery.last = offer if offer.last else delivery.last
        read = self._reader.read(delivery.peer, offer.offset, slot, size)
        deadline = time.monotonic() + self._timeout_s
        self._parcels.append(_Parcel(offer, delivery.peer, blocks, slot, size, deadline, read))

    def _settle(self, parcel: _Parcel) -> bool:
        """Move a parcel on as far as it can go. Returns whether it is finished with."""
        transfer = parcel.offer.transfer
        if not parcel.read.done():
            if time.monotonic() > parcel.deadline:  # also once cancelled, or the slot would never come back
                parcel.deadline += self._timeout_s
                self._reader.reset(parcel.peer)
                self._fail(transfer, "read_timed_out")
            return False
        if parcel.read.exception():
            self._fail(transfer, "read_failed")
        elif parcel.checksums is None and transfer in self._deliveries:
            parcel.checksums = self._staging.unpack(parcel.slot, parcel.blocks)
            for name, block in self._each(parcel.blocks):
                self._cache.pools[name].pin(block)
        if parcel.checksums is not None:
            if not parcel.checksums.ready():
                return False
            for name, block in self._each(parcel.blocks):
                self._cache.pools[name].unpin(block)
            if parcel.checksums.result()[0] != parcel.offer.checksums[:-1]:
                self._fail(transfer, "checksum_mismatch")
            elif transfer in self._deliveries:
                self._accept(parcel)
        self._staging.give_back(parcel.slot)
        return True

    def _accept(self, parcel: _Parcel) -> None:
        transfer = parcel.offer.transfer
        delivery = self._deliveries[transfer]
        delivery.unverified -= 1
        delivery.size += parcel.size
        self._outcomes.append(Acknowledge(transfer, parcel.offer.part))
        if delivery.last and not delivery.unverified:
            del self._deliveries[transfer]
            self._outcomes.append(Delivered(delivery.request, delivery.last.first_token, delivery.size))

    def _fail(self, transfer: int, reason: str) -> None:
        if delivery := self._deliveries.pop(transfer, None):
            self._outcomes.append(Failed(delivery.request, reason))

    @staticmethod
    def _each(blocks: Blocks) -> list[tuple[str, int]]:
        return [(name, block) for name, ids in blocks.items() for block in ids]
