"""The staging and the transport of a worker whose ranks share one cache, as its first rank sees them."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.cache.spec import CacheSpec
from baton.config.schema import TransferConfig
from baton.kv_transfer.agent import LinkError
from baton.kv_transfer.rank_part import AwaitSteps, Copy, Done, Fetch, Order, RankPart, ResetPeer, SetPeer, Task, until
from baton.kv_transfer.shards import owned
from baton.kv_transfer.staging import Blocks, Rows, Staging
from baton.messages import Endpoint


class _Outcome(NamedTuple):
    future: Future[Any]

    def ready(self) -> bool:
        return self.future.done()

    def result(self) -> list[Any]:
        return [self.future.result()]


class Replica(Staging):
    """A parcel passes or fails for all ranks together. Call `advance` in every turn of the worker's loop."""

    def __init__(self, spec: CacheSpec, settings: TransferConfig, own: RankPart, tell: Callable[[Order], None]) -> None:
        super().__init__(spec, settings)
        self.endpoint = own.endpoint
        self._own, self._tell, self._ranks = own, tell, own.staging.ranks
        self._numbers = itertools.count()
        self._answers: dict[int, list[Done]] = {}
        own.answer = self.hear

    def hear(self, done: Done) -> None:
        self._answers[done.number].append(done)

    def advance(self) -> None:
        self._own.advance()

    def wait_for_launched_steps(self) -> None:
        self._order(AwaitSteps())

    def copy(self, slot: int, blocks: Blocks, *, packing: bool) -> _Outcome:
        return _Outcome(self._start(self._pack(slot, blocks) if packing else self._unpack("unpack", slot, blocks)))

    def host_buffer(self) -> NDArray[np.uint8]:
        return self._own.staging.host_buffer()

    def download(self, slot: int, group: str, blocks: list[int], rows: Rows) -> _Outcome:
        def task() -> Task:
            yield from self._pack(slot, {group: blocks})
            yield from self._own.collect(slot, {group: blocks}, range, self._ranks)
            yield from until(self._own.staging.to_host(slot, rows).ready)

        return _Outcome(self._start(task()))

    def upload(self, slot: int, group: str, blocks: list[int], rows: Rows) -> _Outcome:
        def task() -> Task:
            yield from until(self._own.staging.from_host(slot, rows).ready)
            yield from self._unpack("spread", slot, {group: blocks})

        return _Outcome(self._start(task()))

    def add_peer(self, peer: str, endpoint: Endpoint) -> None:
        self._order(SetPeer(peer, endpoint))

    def remove_peer(self, peer: str) -> None:
        self._order(SetPeer(peer, None))

    def reset(self, peer: str) -> None:
        self._order(ResetPeer(peer))

    def read(
        self, peer: str, remote_offset: int, local_offset: int, size: int, blocks: Blocks | None = None
    ) -> Future[float]:
        if blocks is None:
            return self._own.transport.read(peer, remote_offset, local_offset, size)
        return self._start(self._fetch(Fetch(next(self._numbers), peer, remote_offset, local_offset, blocks)))

    def measure(self, peer: str, local_offset: int, size: int) -> Future[float]:
        return self._own.transport.measure(peer, local_offset, size)

    def close(self) -> None:
        self._own.transport.close()

    def _fetch(self, order: Fetch) -> Task:
        began = time.perf_counter()
        answers = yield from self._ask(order, self._ranks)
        if error := next(filter(None, (each.error for each in answers)), None):
            raise LinkError(error)
        return time.perf_counter() - began

    def _pack(self, slot: int, blocks: Blocks) -> Task:
        """A cache that every rank copies needs only the first."""
        shards, ranks = [self._own.staging.shards[name] for name in blocks], self._ranks
        last = max(
            rank for rank in range(ranks) if not rank or any(each.has_any(owned(rank, ranks)) for each in shards)
        )
        return self._checksums(Copy(next(self._numbers), "pack", slot, blocks, last + 1))

    def _unpack(self, action: Literal["unpack", "spread"], slot: int, blocks: Blocks) -> Task:
        return self._checksums(Copy(next(self._numbers), action, slot, blocks, self._ranks))

    def _checksums(self, order: Copy) -> Task:
        answers = yield from self._ask(order, order.ranks)
        return np.array([each.checksums for each in answers], np.int64).sum(0).tolist()  # which wraps, as they do

    def _ask(self, order: Fetch | Copy, ranks: int) -> Task:
        answers = self._answers[order.number] = []
        self._order(order)
        yield from until(lambda: len(answers) == ranks)
        return self._answers.pop(order.number)

    def _order(self, order: Order) -> None:
        self._tell(order)
        self._own.obey(order)

    def _start(self, task: Task) -> Future[Any]:
        future: Future[Any] = Future()

        def settle() -> Task:
            try:
                future.set_result((yield from task))
            except LinkError as error:
                future.set_exception(error)

        self._own.start(settle())
        return future
