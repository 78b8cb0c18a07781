"""What a worker tells its routers about its cache and its load."""

from baton import messages as m
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.step_time import StepTimeModel
from baton.worker.tiers import Tiers


class Reports:
    def __init__(self, scheduler: Scheduler, step_times: StepTimeModel, tiers: Tiers) -> None:
        self.status = m.Status()  # as last reported
        self._scheduler = scheduler
        self._step_times = step_times
        self._tiers = tiers
        self._event_number = 1
        self._newest: dict[int, int] = {}

    def note_arrival(self, key: int) -> None:
        self._newest = self._newest | {key >> m.ID_BITS: key}

    def forget_router(self, tag: int) -> None:
        self._newest = {each: key for each, key in self._newest.items() if each != tag}

    def snapshot(self, *, is_news: bool = False) -> m.CacheEvents:
        """One that goes to every router takes a number of its own."""
        self._event_number += is_news
        stored = {name: pool.published() for name, pool in self._scheduler.cache.pools.items()}
        return m.CacheEvents(self._event_number, True, stored, {})

    def news(self, links: dict[str, float], working_bytes: int, late_kernels: int) -> list[m.ToRouter]:
        scheduler, cache = self._scheduler, self._scheduler.cache
        news = self._tiers.news()
        stored, evicted = {}, {}
        for name, pool in cache.pools.items():
            if changes := pool.take_changes():
                stored[name] = [block_hash for block_hash, present in changes.items() if present]
                evicted[name] = [block_hash for block_hash, present in changes.items() if not present]
        if stored:
            self._event_number += 1
            news.append(m.CacheEvents(self._event_number, False, stored, evicted))
        queued, yielding = scheduler.queued_tokens()
        status = m.Status(
            blocks_pinned=cache.pinned,
            cache_usage=cache.usage,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running) + len(scheduler.reserved),
            filling=sum(each.needs_fill for each in scheduler.waiting + scheduler.reserved),
            preemptions=scheduler.preemptions,
            links=links,
            queued_tokens=queued,
            yielding_tokens=yielding,
            decode_step_s=self._step_times.decode_step_s,
            pace=self._step_times.pace,
            newest=self._newest,
            working_bytes=working_bytes,
            late_kernels=late_kernels,
            prompt_s=self._step_times.prompt_s,
            tiers=self._tiers.statuses(),
            restore_byte_s=self._tiers.source.byte_s,
        )
        if status != self.status:
            self.status = status
            news.append(status)
        return news
