"""A rank's part in the transfers of a worker whose ranks share one cache. The first rank gives the orders."""

import time
from collections.abc import Callable, Generator
from typing import Any, Literal

from msgspec import Struct

from baton.errors import BatonError
from baton.kv_transfer.device_staging import DeviceStaging
from baton.kv_transfer.rank_transport import RankTransport
from baton.kv_transfer.shards import Heads, held
from baton.kv_transfer.staging import Blocks
from baton.messages import Endpoint

Task = Generator[None, None, Any]  # yields for as long as it waits
_SIBLINGS = "this worker"
_ENDED = object()


class _Message(Struct, tag=True, array_like=True):
    pass


class SetPeer(_Message):
    peer: str
    endpoint: Endpoint | None  # None removes it


class ResetPeer(_Message):
    peer: str


class AwaitSteps(_Message):
    pass


class Fetch(_Message):
    number: int
    peer: str
    remote_offset: int
    slot: int
    blocks: Blocks


class Copy(_Message):
    """Before `unpack`, each head is in its owner's slot. Before `spread`, all are in the first rank's."""

    number: int
    action: Literal["pack", "unpack", "spread"]
    slot: int
    blocks: Blocks
    ranks: int  # the first so many take part


class Done(_Message):
    """A rank's answer to the order of that number."""

    number: int
    checksums: list[int] = []
    error: str = ""


Order = SetPeer | ResetPeer | AwaitSteps | Fetch | Copy


def until(is_done: Callable[[], bool]) -> Task:
    while not is_done():
        yield


class RankPart:
    """It makes no collective, so it neither waits for a step nor holds one up."""

    def __init__(self, staging: DeviceStaging, transport: RankTransport, endpoint: Endpoint, timeout_s: float) -> None:
        """`endpoint` is the whole worker's."""
        self.staging, self.transport, self.endpoint = staging, transport, endpoint
        self.answer: Callable[[Done], None] = lambda done: None
        self._timeout_s = timeout_s
        self._tasks: list[Task] = []
        transport.add_peer(_SIBLINGS, endpoint)

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def obey(self, order: Order) -> None:
        match order:
            case SetPeer(peer, Endpoint() as endpoint):
                self.transport.add_peer(peer, endpoint)
            case SetPeer(peer, None):
                self.transport.remove_peer(peer)
            case ResetPeer(peer):
                self.transport.reset(peer)
            case AwaitSteps():
                self.staging.wait_for_launched_steps()
            case Fetch():
                self.start(self._fetch(order))
            case Copy() if self.staging.rank < order.ranks:
                self.start(self._copy(order))

    def start(self, task: Task) -> None:
        if next(task, _ENDED) is not _ENDED:
            self._tasks.append(task)

    def advance(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            self.start(task)

    def collect(self, slot: int, blocks: Blocks, wanted: Heads, owners: int) -> Task:
        """Read heads from the siblings that have them. Like a failed collective, a failure ends the worker."""
        pieces = self.staging.pieces(blocks, wanted, owners)
        pieces.pop(self.staging.rank, None)
        read, deadline = self.transport.read_pieces(_SIBLINGS, slot, slot, pieces), time.monotonic() + self._timeout_s
        yield from until(lambda: read.done() or time.monotonic() > deadline)
        if error := read.exception() if read.done() else "it timed out":
            raise BatonError(f"rank {self.staging.rank} cannot read KV from its worker's other ranks: {error}")

    def _fetch(self, order: Fetch) -> Task:
        read = self.transport.read(order.peer, order.remote_offset, order.slot, 0, order.blocks)
        yield from until(read.done)
        self.answer(Done(order.number, error=repr(read.exception()) if read.exception() else ""))

    def _copy(self, order: Copy) -> Task:
        staging = self.staging
        if order.action != "pack":
            owners = staging.ranks if order.action == "unpack" else 1
            yield from self.collect(order.slot, order.blocks, held(staging.rank, staging.ranks), owners)
        copy = staging.copy(order.slot, order.blocks, packing=order.action == "pack")
        yield from until(copy.ready)
        self.answer(Done(order.number, copy.result()[0]))
