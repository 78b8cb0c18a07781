"""Fills reserved blocks from a peer: pulls its parcels into staging, unpacks them and verifies them."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.cache.manager import BlockIndices, BlockTable, CacheManager
from baton.kv_transfer.staging import Blocks, Checksums, Staging
from baton.kv_transfer.transport import Transport
from baton.messages import Acknowledge, FillFailed, Offer
from baton.sampling import Sample


class Delivered(NamedTuple):
    key: int
    first_token: Sample | None
    size: int


@dataclass
class _Delivery:
    key: int  # of the sequence
    peer: str
    missing: dict[str, dict[int, int]]  # by group: index -> reserved block, for those not yet offered
    offers: deque[Offer] = field(default_factory=deque)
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
    checksums: Checksums | None = None
    is_hung: bool = False  # its read has timed out, but cannot be cancelled


class PeerSource:
    """Nothing here publishes a block: that waits until the whole fill has been delivered."""

    def __init__(
        self, cache: CacheManager, staging: Staging, transport: Transport, timeout_s: float, clock: Callable[[], float]
    ) -> None:
        self._cache = cache
        self._staging = staging
        self._transport = transport
        self._timeout_s = timeout_s
        self._clock = clock
        self._deliveries: dict[int, _Delivery] = {}  # by transfer id
        self._parcels: list[_Parcel] = []
        self._outcomes: list[Acknowledge | Delivered | FillFailed] = []

    @property
    def busy(self) -> bool:
        return not all(parcel.is_hung for parcel in self._parcels)

    def expect(self, transfer: int, key: int, peer: str, table: BlockTable, wanted: BlockIndices) -> None:
        self.cancel(key)
        missing = {name: {index: table.blocks[name][index] for index in indices} for name, indices in wanted.items()}
        self._deliveries[transfer] = _Delivery(key, peer, missing)

    def offer(self, offer: Offer) -> None:
        if offer.transfer in self._deliveries:
            self._deliveries[offer.transfer].offers.append(offer)

    def cancel(self, key: int) -> None:
        """A parcel in flight keeps its slot until its read ends, and its blocks until its unpacking does."""
        self._deliveries = {transfer: each for transfer, each in self._deliveries.items() if each.key != key}

    def advance(self) -> list[Acknowledge | Delivered | FillFailed]:
        self._parcels = [parcel for parcel in self._parcels if not self._settle(parcel)]
        for transfer, delivery in list(self._deliveries.items()):
            while delivery.offers and transfer in self._deliveries:
                if (slot := self._staging.lease(delivery.peer)) is not None:
                    self._fetch(delivery, delivery.offers.popleft(), slot)
                elif self._parcels and not self.busy:  # hung reads hold the slots, perhaps for ever
                    self._fail(transfer, "read_timed_out")
                else:
                    break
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
        read = self._transport.read(delivery.peer, offer.offset, slot, size, blocks)
        self._parcels.append(_Parcel(offer, delivery.peer, blocks, slot, size, self._clock() + self._timeout_s, read))

    def _settle(self, parcel: _Parcel) -> bool:
        """Move a parcel on as far as it can go. Returns whether it is finished with."""
        transfer = parcel.offer.transfer
        if not parcel.read.done():
            if not parcel.is_hung and self._clock() > parcel.deadline:
                parcel.is_hung = True
                self._transport.reset(parcel.peer)
                self._fail(transfer, "read_timed_out")
            return False
        if parcel.read.exception():
            self._fail(transfer, "read_failed")
        elif parcel.checksums is None and transfer in self._deliveries:
            parcel.checksums = self._staging.copy(parcel.slot, parcel.blocks, packing=False)
            self._cache.pin(parcel.blocks)
        if parcel.checksums is not None:
            if not parcel.checksums.ready():
                return False
            self._cache.unpin(parcel.blocks)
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
            self._outcomes.append(Delivered(delivery.key, delivery.last.first_token, delivery.size))

    def _fail(self, transfer: int, reason: str) -> None:
        if delivery := self._deliveries.pop(transfer, None):
            self._outcomes.append(FillFailed(delivery.key, reason))
