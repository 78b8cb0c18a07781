"""A worker's staging buffer: fixed slots, each leased for one parcel at a time."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig

Blocks = dict[str, list[int]]  # by group: block ids
Rows = NDArray[np.uint8]  # one group's blocks on the host, as [blocks, bytes of one]
_ALIGNMENT = 256


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def slot_bytes(spec: CacheSpec, settings: TransferConfig) -> int:
    """A parcel holds whole blocks, so at least one of any group."""
    return _aligned(max(settings.parcel_kib * 1024, *(spec.block_bytes(group) for group in spec.groups)))


def staging_bytes(spec: CacheSpec, settings: TransferConfig) -> int:
    return slot_bytes(spec, settings) * (settings.staging_parcels + 1)


class Checksums(Protocol):
    """Of a copy that may still be running. Read them before giving its slot back."""

    def ready(self) -> bool: ...

    def result(self) -> list[Any]:
        """One list, with a checksum for each group."""


class Staging(ABC):
    """Slots are named by their offset. One more, never leased, is for measuring links."""

    def __init__(self, spec: CacheSpec, settings: TransferConfig) -> None:
        self.slot_bytes = slot_bytes(spec, settings)
        self.probe_slot = settings.staging_parcels * self.slot_bytes
        self._block_bytes = {group.name: spec.block_bytes(group) for group in spec.groups}
        self._free = list(range(0, self.probe_slot, self.slot_bytes))
        self._quota = -(-settings.staging_parcels // 2)  # so that one stalled peer leaves slots for the others
        self._leased: dict[int, str] = {}
        self._per_peer: Counter[str] = Counter()

    @property
    def leased(self) -> int:
        return len(self._leased)

    def lease(self, peer: str) -> int | None:
        if not self._free or self._per_peer[peer] >= self._quota:
            return None
        slot = self._free.pop()
        self._leased[slot] = peer
        self._per_peer[peer] += 1
        return slot

    def give_back(self, slot: int) -> None:
        self._per_peer -= Counter([self._leased.pop(slot)])
        self._free.append(slot)

    def segment_bytes(self, group: str, blocks: int) -> int:
        return _aligned(blocks * self._block_bytes[group])

    def blocks_within(self, group: str, room: int) -> int:
        return room // self._block_bytes[group]

    @abstractmethod
    def copy(self, slot: int, blocks: Blocks, *, packing: bool) -> Checksums:
        """Start packing blocks into a slot, or unpacking them from it. Copies run in the order of these calls."""

    def host_buffer(self) -> NDArray[np.uint8]:
        """As large as a slot, for `download` and `upload`."""
        return np.empty(self.slot_bytes, np.uint8)

    @abstractmethod
    def download(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Checksums:
        """Start copying blocks to a host buffer, by way of a slot. Only `ready` is of use in the result."""

    @abstractmethod
    def upload(self, slot: int, group: str, blocks: list[int], rows: Rows) -> Checksums:
        """The reverse of `download`."""

    @abstractmethod
    def wait_for_launched_steps(self) -> None:
        """Make all later copies wait for the steps launched so far. The host does not wait."""
