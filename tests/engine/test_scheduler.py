"""The scheduler's rule, case by case."""

import pytest
from msgspec.structs import replace

from baton.cache.manager import CacheManager
from baton.cache.sizing import default_max_running
from baton.cache.spec import CacheSpec, Field, Group
from baton.engine.engine import Engine
from baton.engine.scheduler.buckets import Buckets, Needs
from baton.engine.scheduler.plan import Matched, Outcome
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Fill, Sequence, State
from baton.engine.speculation.draft_budget import DraftBudget
from baton.messages import Bypass, Job
from baton.sampling import Sample, Sampling

SPEC = CacheSpec(16, (Group("kv", "history", (Field("kv", (1,), "float32"),)),))
TOKEN = Sample([7])


def new_scheduler(blocks=999, max_running=4, step_tokens=512, **more):
    return Scheduler(CacheManager(SPEC, {"kv": 1 + blocks}), max_running, step_tokens, 4096, **more)


def add(scheduler, token, length, *, remote=False, max_tokens=9, priority=0, **more):
    job = Job([token] * length, length, Sampling(max_tokens=max_tokens), priority=priority)
    sequence = Sequence(SPEC, token, job, fill=Fill(length, Bypass(0)) if remote else None, **more)
    scheduler.add(sequence)
    return sequence


def outcome(plan):
    return Outcome([TOKEN for chunk in plan.chunks if chunk.samples], [])


def step(scheduler):
    if plan := scheduler.plan():
        scheduler.commit(plan, outcome(plan))
    return plan


def test_sequences_that_wait_for_a_fill_take_no_place_and_hold_nobody_up():
    scheduler = new_scheduler(blocks=80)
    long = [add(scheduler, token, 200, remote=True) for token in range(8)]
    short = add(scheduler, 99, 20)
    assert [chunk.sequence for chunk in step(scheduler).chunks] == [short]
    assert [each.state for each in long] == [State.FILLING] * 3 + [State.WAITING] * 5


def test_a_flood_of_short_prompts_does_not_starve_a_long_one_of_blocks():
    scheduler = new_scheduler(blocks=20)
    for token in range(3):
        add(scheduler, token, 70, max_tokens=3 + token)
    step(scheduler)
    long = add(scheduler, 99, 250, remote=True)
    for token in range(100, 120):
        add(scheduler, token, 70, max_tokens=4)
        step(scheduler)
    assert long.state is State.FILLING


def test_a_filled_sequence_waits_for_a_place_with_its_blocks():
    scheduler = new_scheduler(max_running=1)
    running = add(scheduler, 1, 20, max_tokens=3)
    step(scheduler)
    filled = add(scheduler, 2, 200, remote=True)
    step(scheduler)
    scheduler.finish_fill(filled, TOKEN)
    assert filled.state is State.FILLED
    plans = [step(scheduler) for _ in range(3)]
    assert running.state is State.ENDED and len(filled.tokens) > 201
    assert not any(plan.prompts for plan in plans if plan)


def test_sequences_that_lack_the_same_blocks_wait_for_one_fill_and_share_them():
    scheduler = new_scheduler(max_running=8)
    first, *others = [add(scheduler, 1, 200, remote=True) for _ in range(8)]
    step(scheduler)
    scheduler.finish_fill(first, TOKEN)
    for _ in range(3):
        step(scheduler)
    assert sum(isinstance(event, Matched) and bool(event.fill) for event in scheduler.take_events()) == 1
    assert {(each.state, each.table.match.cached) for each in others} == {(State.RUNNING, 192)}
    assert scheduler.cache.pinned == 12 + 8


def test_when_the_shared_fill_is_cancelled_the_next_sequence_asks_for_it():
    scheduler = new_scheduler()
    first, second = (add(scheduler, 1, 200, remote=True) for _ in range(2))
    step(scheduler)
    scheduler.end(first)
    step(scheduler)
    assert second.state is State.FILLING


def test_a_lower_priority_number_goes_first_but_nobody_starves():
    scheduler = new_scheduler(max_running=1)
    patient = add(scheduler, 1, 20, max_tokens=1, priority=9)
    served = []
    for token in range(2, 22):
        add(scheduler, token, 20, max_tokens=1, priority=-1)
        served += [chunk.sequence for chunk in step(scheduler).chunks]
    assert 0 < served.index(patient) <= 8


def test_neither_a_fill_nor_a_prompt_that_yields_takes_the_promotion_and_that_prompt_is_served_too():
    scheduler = new_scheduler(max_running=1)
    add(scheduler, 1, 200, remote=True)
    yielding, patient = (
        add(scheduler, 2, 20, max_tokens=1, yields=True),
        add(scheduler, 3, 20, max_tokens=1, priority=1),
    )
    served = []
    for token in range(4, 80):
        add(scheduler, token, 20, max_tokens=1)
        served += [chunk.sequence for chunk in step(scheduler).chunks]
    assert (served.index(patient), served.index(yielding)) == (8, 64)


def test_a_prompt_whose_prefix_has_since_been_cached_stops_waiting_behind_hand_offs():
    scheduler = new_scheduler()
    for token in range(6):
        add(scheduler, token, 200, remote=True)
    add(scheduler, 99, 160, max_tokens=1)
    late = add(scheduler, 99, 162, remote=True, max_tokens=1)
    late.fill.bypass = Bypass(8)
    for _ in range(2):
        step(scheduler)
    assert late.state is State.ENDED and len(late.tokens) == 163


def test_paced_chunks_fill_a_graph_and_a_stream_that_joins_during_one_gets_a_plain_step():
    buckets = Buckets(4096)
    buckets.add_for_prompts(SPEC, 4, 128)
    scheduler = new_scheduler(buckets=buckets)
    joining, sizes = add(scheduler, 1, 200, remote=True), []
    add(scheduler, 2, 200, chunk_tokens=100)
    for number in range(3):
        plan = scheduler.plan()
        if number == 0:
            scheduler.finish_fill(joining, TOKEN)
        scheduler.commit(plan, outcome(plan))
        sizes.append([len(chunk.tokens) for chunk in plan.chunks])
    assert sizes == [[64], [1], [1, 63]]


def test_a_full_step_beside_a_full_batch_with_drafts_has_a_graph():
    buckets = Buckets(1 << 20, drafts=5)
    buckets.add_for_streams(64)
    buckets.add_for_prompts(CacheSpec(16, SPEC.groups, replay_tail=128), 64, 8192)
    bucket = buckets.choose(Needs(streams=64, prompts=1, tokens=8192 - 384, tail=128, outputs=1, context=70_000), 5)
    assert bucket.tokens == 8192 and bucket.context >= 70_000


@pytest.mark.parametrize("launch_s", [0, 0.4])
def test_a_step_is_launched_behind_a_prompt_shortly_before_that_ends(launch_s):
    now, launches = [0.0], []

    class Step:
        is_drawn = True

        def __init__(self, plan):
            now[0] += launch_s
            launches.append(now[0])
            self.plan, self.ends = plan, len(launches)

        def advance(self):
            return now[0] >= self.ends

        def result(self):
            return outcome(self.plan)

    scheduler = new_scheduler()
    runner = type("Runner", (), {"launch": staticmethod(Step)})
    engine = Engine(scheduler, runner, DraftBudget(0, False), overlap=True, clock=lambda: now[0])
    add(scheduler, 1, 4000, max_tokens=1)
    while now[0] < 8:
        engine.advance()
        now[0] += 0.01
    assert len(launches) == 8
    assert all(number - 0.3 < launch < number for number, launch in list(enumerate(launches))[5:])


@pytest.mark.parametrize(
    ("step_tokens", "length", "stops"),
    [(40, 100, [32, 64, 100]), (32, 65, [32, 48, 65]), (5, 49, [16, 32, 49]), (5, 50, [16, 32, 48, 50])],
)
def test_a_recurrent_prompt_is_cut_at_its_grain_and_never_before_a_lone_token(step_tokens, length, stops):
    spec = replace(SPEC, prefill_grain=16)
    scheduler = Scheduler(CacheManager(spec, {"kv": 99}), 4, step_tokens, 4096)
    job, chunks = Job([1] * length, length, Sampling(max_tokens=1)), []
    for _ in range(2):  # the second is a prefix hit
        scheduler.add(Sequence(spec, 0, job))
        chunks += [chunk for plan in iter(lambda: step(scheduler), None) for chunk in plan.prompts]
    assert [chunk.start + len(chunk.tokens) for chunk in chunks] == [*stops, length]
    assert chunks[-1].start == (length - 2) // 16 * 16


@pytest.mark.parametrize(("gigabytes", "expected"), [(100, 256), (50, 128), (20, 64), (1, 64)])
def test_the_default_batch_follows_the_memory_that_its_snapshots_take(gigabytes, expected):
    snapshots = Group("state", "window", (Field("state", (8 << 20,), "float32", 16),), lookback=1)
    spec = replace(SPEC, groups=(*SPEC.groups, snapshots))
    assert default_max_running(spec, gigabytes * 10**9, place_bytes=10**6, draft_reach=0) == expected
