"""Decides what a worker saves in its tiers, and flushes them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from baton import messages as m
from baton.cache.manager import BlockTable, CacheManager
from baton.kv_transfer.staging import Staging
from baton.kv_transfer.tiers.source import TierSource
from baton.kv_transfer.tiers.tier import Tier
from baton.kv_transfer.tiers.writer import TierWriter

# The share of host memory that holds blocks which the pools have yet to evict: as a rule, and for long prompts.
_SPILLED_AHEAD, _SPILLED_AHEAD_AT_MOST = 0.25, 0.5
_HASHES_IN_A_REPORT = 4096  # a router takes about two milliseconds over these


class Stores(NamedTuple):
    host: Tier | None = None
    disk: Tier | None = None


class Tiers:
    """Host memory gets blocks shortly before the pools evict them, so that it adds to their room whatever its size.

    The disk gets a sequence's when that ends, so that other workers and later ones have them.
    """

    def __init__(self, stores: Stores, cache: CacheManager, staging: Staging, clock: Callable[[], float]) -> None:
        self._host, self._disk = stores
        self._cache = cache
        self._writers = {tier: TierWriter(tier, cache, staging, clock) for tier in stores if tier}
        self._flushes: dict[int, list[Future[None]]] = {}
        self._horizons = self._horizons_for(0)
        self._longest = 0  # of the sequences so far, in blocks
        self.source = TierSource(list(self._writers), cache, staging, clock)

    @property
    def busy(self) -> bool:
        return self.source.busy or any(writer.busy or tier.events for tier, writer in self._writers.items())

    @property
    def is_saving(self) -> bool:
        """Whether blocks would be lost to the disk if the worker ended now."""
        return bool(self._disk and self._writers[self._disk].has_work)

    def on_release(self, table: BlockTable) -> None:
        if table.complete > self._longest:
            self._longest, self._horizons = table.complete, self._horizons_for(table.complete)
        if self._disk:
            for group, hashes in self._cache.worth_keeping(table).items():
                self._writers[self._disk].save(group, hashes)

    def advance(self) -> None:
        for group, horizon in self._horizons.items():
            if self._host and (hashes := self._cache.pools[group].spill(horizon)):
                self._writers[self._host].save(group, hashes[::-1])  # a sequence's last block is the first to go
        for tier, writer in self._writers.items():
            writer.advance()
            tier.advance()

    def flush(self, order: int) -> None:
        for pool in self._cache.pools.values():
            pool.flush()
        for writer in self._writers.values():
            writer.discard()
        self._flushes[order] = [tier.flush() for tier in self._writers]

    def report(self, store: str) -> None:
        for tier in self._writers:
            if tier.store == store:
                tier.report()

    def statuses(self) -> dict[str, m.TierStatus]:
        return {tier.name: tier.status() for tier in self._writers}

    def news(self) -> list[m.ToRouter]:
        news: list[m.ToRouter] = []
        for tier in self._writers:
            room = _HASHES_IN_A_REPORT
            while tier.events and room > 0:
                news.append(events := tier.events.popleft())
                room -= len(events.hashes)
        for order in [order for order, flushes in self._flushes.items() if all(each.done() for each in flushes)]:
            errors = filter(None, (each.exception() for each in self._flushes.pop(order)))
            news.append(m.Flushed(order, "; ".join(map(str, errors))))
        return news

    def _horizons_for(self, longest: int) -> dict[str, int]:
        """How many allocations ahead each pool spills. One plan can take as many blocks as a prompt has."""
        if not (host := self._host):
            return {}
        horizons = {}
        for group in filter(self._cache.spec.is_shared, self._cache.spec.groups):
            room = host.capacity / host.block_bytes[group.name]
            share = room / len(host.block_bytes)
            burst = min(2 * longest, _SPILLED_AHEAD_AT_MOST * (room if group.retention == "history" else share))
            horizons[group.name] = int(max(1, burst, _SPILLED_AHEAD * share))
        return horizons
