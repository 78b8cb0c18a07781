"""Packs blocks into parcels and offers them. The receiver pulls."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.cache.manager import BlockIndices, BlockTable, CacheManager
from baton.kv_transfer.staging import Blocks, Checksums, Staging
from baton.messages import Offer
from baton.sampling import Sample


@dataclass
class _Shipment:
    peer: str
    parcel_bytes: int
    position: int
    uncollected: dict[str, deque[int]]
    collected: dict[str, deque[tuple[int, int]]]  # (index, block), pinned until packed
    first_token: Sample | None = None
    collected_at: float = 0.0
    is_collected: bool = False  # nothing is left to collect
    is_finished: bool = False  # and the first token, if there is one, is known
    parts: int = 0
    acknowledged: int = 0
    closed: bool = False  # the last parcel has been packed
    slots: dict[int, int] = field(default_factory=dict)  # by part, for those offered and not yet acknowledged


class _Packing(NamedTuple):
    offer: Offer
    blocks: Blocks
    checksums: Checksums


class Sender:
    """A slot's lease ends with its acknowledgement or its transfer's cancellation, never with time."""

    def __init__(self, cache: CacheManager, staging: Staging, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._cache = cache
        self._staging = staging
        self._shipments: dict[int, _Shipment] = {}
        self._packing: deque[_Packing] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._packing)

    @property
    def transfers(self) -> set[int]:
        return set(self._shipments)

    def open(self, transfer: int, peer: str, position: int, wanted: BlockIndices, parcel_bytes: int) -> None:
        self._shipments[transfer] = _Shipment(
            peer,
            min(parcel_bytes, self._staging.slot_bytes),
            position,
            uncollected={name: deque(indices) for name, indices in wanted.items()},
            collected={name: deque() for name in wanted},
        )

    def ship(self, transfer: int, peer: str, blocks: dict[str, dict[int, int]], parcel_bytes: int) -> None:
        """Send blocks that are already final. They are given by group, then by index."""
        self.open(transfer, peer, 0, {name: [] for name in blocks}, parcel_bytes)
        shipment = self._shipments[transfer]
        shipment.collected, shipment.is_collected = {name: deque(each.items()) for name, each in blocks.items()}, True
        self._cache.pin({name: list(places.values()) for name, places in blocks.items()})
        self.finish(transfer, None)

    def collect(self, transfer: int, table: BlockTable, computed: int) -> None:
        """Take hold of the wanted blocks that are final: full ones of history, and at the end all the rest."""
        shipment, spec = self._shipments[transfer], self._cache.spec
        at_end = computed == shipment.position
        shipment.is_collected |= at_end
        shipment.collected_at = self._clock()
        # The last block is left for the end, so that there is a last parcel to close the transfer.
        full = min(max(computed, table.match.held), shipment.position - 1) // spec.block_tokens
        for group in spec.groups:
            indices = shipment.uncollected.get(group.name)
            while indices and (at_end or (group.retention == "history" and indices[0] < full)):
                index = indices.popleft()
                block = table.blocks[group.name][index]
                self._cache.pools[group.name].pin(block)
                shipment.collected[group.name].append((index, block))

    def collect_early(self, endings: list[tuple[int, BlockTable]]) -> None:
        """For transfers that the launched step will complete: pack behind it.

        Every later copy then waits for that step, so this is skipped while others are waiting for slots.
        """
        endings = [ending for ending in endings if not self._shipments[ending[0]].is_collected]
        if endings and not any(any(each.collected.values()) for each in self._shipments.values()):
            self._staging.wait_for_launched_steps()
            for transfer, table in endings:
                self.collect(transfer, table, self._shipments[transfer].position)

    def finish(self, transfer: int, first_token: Sample | None) -> None:
        """The last parcel is not offered before this."""
        shipment = self._shipments[transfer]
        shipment.first_token, shipment.is_finished = first_token, True

    def acknowledge(self, transfer: int, part: int) -> None:
        shipment = self._shipments.get(transfer)
        if shipment and part in shipment.slots:
            self._staging.give_back(shipment.slots.pop(part))
            shipment.acknowledged += 1
            if shipment.closed and shipment.acknowledged == shipment.parts:
                del self._shipments[transfer]

    def cancel(self, transfer: int) -> None:
        if shipment := self._shipments.pop(transfer, None):
            for slot in shipment.slots.values():
                self._staging.give_back(slot)
            self._cache.unpin({name: [block for _, block in pairs] for name, pairs in shipment.collected.items()})

    def advance(self) -> list[Offer]:
        """Start what packing there is room for, and return the offers of the parcels that are ready."""
        for transfer, shipment in self._shipments.items():
            while any(shipment.collected.values()) and (slot := self._staging.lease(shipment.peer)) is not None:
                self._pack(transfer, shipment, slot)
        offers = []
        while self._packing and self._is_ready(self._packing[0]):
            offer, blocks, checksums = self._packing.popleft()
            self._cache.unpin(blocks)
            if sent := self._shipments.get(offer.transfer):
                if offer.last:
                    offer.first_token = sent.first_token
                    offer.packing_s = sent.collected_at and self._clock() - sent.collected_at
                offer.checksums = [*checksums.result()[0], offer.header_checksum()]
                sent.slots[offer.part] = offer.offset
                offers.append(offer)
            else:
                self._staging.give_back(offer.offset)
        return offers

    def _is_ready(self, packing: _Packing) -> bool:
        shipment = self._shipments.get(packing.offer.transfer)
        return (not packing.offer.last or not shipment or shipment.is_finished) and packing.checksums.ready()

    def _pack(self, transfer: int, shipment: _Shipment, slot: int) -> None:
        indices: BlockIndices = {}
        blocks: Blocks = {}
        room = shipment.parcel_bytes
        for name, pairs in shipment.collected.items():
            if taken := [pairs.popleft() for _ in range(min(len(pairs), self._staging.blocks_within(name, room)))]:
                indices[name] = [index for index, _ in taken]
                blocks[name] = [block for _, block in taken]
                room -= self._staging.segment_bytes(name, len(taken))
        last = shipment.closed = shipment.is_collected and not any(shipment.collected.values())
        offer = Offer(transfer, shipment.parts, indices, [], slot, last, None)
        shipment.parts += 1
        self._packing.append(_Packing(offer, blocks, self._staging.copy(slot, blocks, packing=True)))
