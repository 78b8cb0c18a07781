"""A hand-off does not wait for its blocks to be published or freed, and nobody else notices."""

import pytest

from baton.cache.manager import CacheManager
from baton.cache.spec import CacheSpec, Field, Group
from baton.engine.scheduler.plan import Outcome, Sampled
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Fill, Sequence, State
from baton.messages import Bypass, Job
from baton.sampling import Sample, Sampling

BLOCK, FULL_BLOCKS = 8, 5
SPEC = CacheSpec(BLOCK, (Group("history", "history", (Field("keys", (1,), "int32"),)),))
PROMPT = list(range(FULL_BLOCKS * BLOCK + 3))


def new_scheduler(blocks=32):
    return Scheduler(CacheManager(SPEC, {"history": 1 + blocks}), max_running=2, step_tokens=64, max_length=128)


def new_sequence(prompt=PROMPT, max_tokens=20):
    return Sequence(SPEC, 0, Job(list(prompt), len(prompt), Sampling(max_tokens=max_tokens)))


def published(scheduler):
    return len(scheduler.cache.pools["history"].published())


def commit(scheduler, plan):
    scheduler.commit(plan, Outcome([Sample([1]) for chunk in plan.chunks if chunk.samples], []))


def receive(scheduler, max_tokens=20):
    sequence = new_sequence(max_tokens=max_tokens)
    sequence.fill = Fill(len(PROMPT), Bypass(0))
    scheduler.add(sequence)
    assert scheduler.plan() is None and sequence.state is State.FILLING
    scheduler.finish_fill(sequence, Sample([1]))
    return sequence


def send(scheduler):
    sequence = new_sequence(max_tokens=1)
    scheduler.add(sequence)
    commit(scheduler, scheduler.plan())


def test_a_received_prompt_is_published_behind_its_first_step():
    scheduler = new_scheduler()
    receive(scheduler)
    plan = scheduler.plan()
    assert plan.streams and published(scheduler) == 0
    commit(scheduler, plan)
    assert published(scheduler) == FULL_BLOCKS


def test_a_sent_prompt_is_published_and_freed_after_its_token_is_known():
    scheduler = new_scheduler()
    send(scheduler)
    assert isinstance(scheduler.take_events()[-1], Sampled) and published(scheduler) == 0
    assert scheduler.release_ended() and not scheduler.release_ended()
    assert (published(scheduler), scheduler.cache.pinned) == (FULL_BLOCKS, 0)


def test_a_worker_that_is_never_idle_frees_a_sent_prompt_with_its_next_step():
    scheduler = new_scheduler()
    scheduler.add(new_sequence([99]))
    send(scheduler)
    commit(scheduler, scheduler.plan())
    assert (published(scheduler), scheduler.cache.pinned) == (FULL_BLOCKS, 1)


@pytest.mark.parametrize("hand_off", [send, receive])
def test_the_next_request_finds_the_prompt(hand_off):
    scheduler, follower = new_scheduler(), new_sequence()
    hand_off(scheduler)
    scheduler.add(follower)
    commit(scheduler, scheduler.plan())
    scheduler.plan()
    assert follower.table.match.cached == FULL_BLOCKS * BLOCK


@pytest.mark.parametrize("interrupt", [Scheduler.end, Scheduler.recompute])
def test_a_received_prompt_stays_cached_if_it_never_runs(interrupt):
    scheduler = new_scheduler()
    interrupt(scheduler, receive(scheduler))
    scheduler.release_ended()
    assert (published(scheduler), scheduler.cache.pinned) == (FULL_BLOCKS, 0)


def test_a_cancelled_prompt_keeps_its_blocks_until_its_launched_step_has_run():
    scheduler = new_scheduler()
    sequence, plan = receive(scheduler), scheduler.plan()
    scheduler.end(sequence)
    scheduler.release_ended()
    assert scheduler.cache.pinned == FULL_BLOCKS + 1
    commit(scheduler, plan)
    scheduler.release_ended()
    assert scheduler.cache.pinned == 0


def test_nobody_is_preempted_for_blocks_that_a_sent_prompt_no_longer_needs():
    scheduler = new_scheduler(blocks=FULL_BLOCKS + 3)
    scheduler.add(other := new_sequence([99] * (BLOCK - 1)))
    commit(scheduler, scheduler.plan())
    send(scheduler)
    pool = scheduler.cache.pools["history"]
    while pool.available:
        pool.allocate()
    assert other.next_position == BLOCK
    assert scheduler.plan().chunks[0].sequence is other and scheduler.preemptions == 0
