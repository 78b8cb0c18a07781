"""The index against real pools, over a link that loses, repeats and reorders their events."""

import random

import pytest

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.cache.manager import BlockTable, CacheManager
from baton.cache.spec import CacheSpec, Field, Group
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.step_time import StepTimeModel
from baton.router.index import PrefixIndex
from baton.worker.reports import Reports
from baton.worker.tiers import Stores, Tiers

FIELDS = (Field("rows", (1,), "float32"),)
SPEC = CacheSpec(4, (Group("history", "history", FIELDS), Group("window", "window", FIELDS, lookback=5)))
_draw = random.Random(0)
PROMPTS = [[stem] * 8 + _draw.choices(range(2), k=_draw.randrange(1, 24)) for stem in range(4) for _ in range(6)]


class Worker:
    def __init__(self):
        self.cache = CacheManager(SPEC, {"history": 24, "window": 14})
        tiers = Tiers(Stores(), self.cache, None, lambda: 0)
        self.reports = Reports(Scheduler(self.cache, 1, 64, 64), StepTimeModel(), tiers)

    def compute(self, prompt):
        holding = BlockTable(SPEC, prompt, len(prompt), "")
        assert self.cache.resume(holding, self.cache.match(holding), 0) and self.cache.extend(holding, len(prompt))
        self.cache.commit(holding, len(prompt))
        self.cache.release(holding)
        return [each for each in self.reports.news({}, 0, 0) if isinstance(each, m.CacheEvents)]


def predicted(index, prompt, names):
    cached = index.cached_tokens(SPEC, BlockHashes(prompt, 4, ""), len(prompt), len(prompt))
    return {name: cached.on(name) for name in names}


def assert_exact(index, workers):
    for prompt in PROMPTS:
        real = {
            name: each.cache.match(BlockTable(SPEC, prompt, len(prompt), "")).cached for name, each in workers.items()
        }
        assert predicted(index, prompt, workers) == real


def join(index, workers, name):
    workers[name] = Worker()
    index.add(name)
    index.apply(name, workers[name].reports.snapshot())


@pytest.mark.parametrize("seed", range(20))
def test_it_converges_without_a_loop_of_snapshots(seed):
    draw, index, workers = random.Random(seed), PrefixIndex(), {}
    for name in "abc":
        join(index, workers, name)
    in_flight = {name: [] for name in workers}
    faults = snapshots = 0

    def deliver(name, events):
        nonlocal snapshots
        if index.apply(name, events):
            snapshots += 1
            in_flight[name].append(workers[name].reports.snapshot(is_news=True))

    for _ in range(300):
        name, chance = draw.choice("abc"), draw.random()
        queue = in_flight[name]
        if chance < 0.4:
            queue += workers[name].compute(draw.choice(PROMPTS))
        elif chance < 0.41:  # a restart, under the same name
            index.remove(name)
            queue.clear()
            join(index, workers, name)
        elif queue and chance < 0.46 and not queue[0].snapshot:  # a link that loses a snapshot is itself lost
            faults += 1
            del queue[0]
        elif queue and chance < 0.52:
            deliver(name, queue[0])  # and again later
        elif len(queue) > 1 and chance < 0.58 and not queue[0].snapshot:
            faults += 1
            deliver(name, queue.pop(1))
        elif queue:
            deliver(name, queue.pop(0))

    for name, queue in in_flight.items():
        queue += workers[name].compute([9] * 9)  # a loss shows only when a later event comes
        while queue:
            deliver(name, queue.pop(0))
    assert_exact(index, workers)
    assert 0 < snapshots <= faults


@pytest.mark.parametrize("seed", range(5))
def test_it_is_exact_after_every_event_of_a_sound_link(seed):
    draw, index, workers = random.Random(seed), PrefixIndex(), {}
    for _ in range(60):
        name = draw.choice("abcd")
        if name not in workers:
            join(index, workers, name)
        elif draw.random() < 0.1:
            index.remove(name)
            del workers[name]
        else:
            assert not any(index.apply(name, events) for events in workers[name].compute(draw.choice(PROMPTS)))
        assert_exact(index, workers)


def test_a_promise_counts_until_it_is_retracted_and_is_not_inherited():
    index, prompt = PrefixIndex(), list(range(13))
    blocks = BlockHashes(prompt, 4, "").span(0, 3)
    for name in "ab":
        index.add(name)
        index.promise(name, blocks)
    assert predicted(index, prompt, "ab") == {"a": 12, "b": 12}
    index.retract("a", blocks)
    index.remove("b")
    index.add("c")
    assert predicted(index, prompt, "ac") == {"a": 0, "c": 0}
