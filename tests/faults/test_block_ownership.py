import pytest

from baton import messages as m
from tests.support.served import wait_until


def pinned(lab, role):
    return sum(worker["blocks_pinned"] for worker in lab.workers(role))


@pytest.mark.parametrize(
    ("state", "held", "to_router"),
    [
        ("queued", m.Admitted, True),
        ("prefilling", m.Expect, False),
        ("transferring", m.Offer, True),
        ("reading", m.Acknowledge, True),
    ],
)
def test_a_client_leaves_during_a_hand_off(lab, new_prompt, state, held, to_router):
    prompt = new_prompt(400)
    with lab.relay.holding(held, to_router) as messages:
        pending = lab.send(prompt, max_tokens=1000)
        wait_until(lambda: messages and pinned(lab, "decode"))
        pending.leave()
        lab.wait_until_idle()
    assert lab.check(prompt)["uncached_tokens"] == len(prompt)  # no part of the hand-off entered the cache


def test_a_client_leaves_while_decoding_or_queued_behind_those_that_are(lab, new_prompt):
    finished = []

    def watch(message, deliver):
        finished.extend([message] * bool(message.finish_reason))
        deliver(message)

    with lab.relay.altering(m.Tokens, watch):
        requests = [lab.send(new_prompt(8), max_tokens=2000, temperature=1, stream=True) for _ in range(12)]
        wait_until(lambda: lab.metric("vllm:num_requests_waiting") >= 4 and lab.metric("vllm:num_requests_running"))
        for pending in requests:
            pending.leave()
        lab.wait_until_idle()
    assert not finished


def test_a_full_pool_is_cleaned_up_with_no_new_traffic(lab, new_prompt):
    with lab.relay.holding(m.Offer) as offers:
        requests = [lab.send(new_prompt(2000), max_tokens=8) for _ in range(2)]
        wait_until(lambda: offers and all(worker["cache_usage"] > 0.95 for worker in lab.workers("decode")))
        for pending in requests:
            pending.leave()
        lab.wait_until_idle()


def test_a_revoked_reservation_frees_the_prefill_worker_at_once(lab, new_prompt):
    """A running request outgrows the pool, and takes the blocks that were reserved for a hand-off."""
    shared, options = new_prompt(32), {"max_tokens": 150, "temperature": 1, "seed": 1}
    long = shared + new_prompt(1900)
    lab.complete(shared + new_prompt(1), max_tokens=1)  # draws both requests to one worker
    with lab.relay.holding(m.Offer) as offers:
        reserving = lab.send(long)
        wait_until(lambda: offers and pinned(lab, "prefill"))
        growing = lab.complete(shared + long[32:33], **options)
        wait_until(lambda: not pinned(lab, "prefill"))
    assert lab.check(long, reserving.result())["reason"] == "reservation_revoked"
    lab.check(shared + long[32:33], growing, **options)


def test_blocks_evicted_after_routing_are_recomputed_and_counted(lab, new_prompt):
    prompt = new_prompt(320)
    first = lab.check(prompt)
    before = lab.metric("baton_mispredicted_hits_total")
    delayed = []

    def delay_the_repeat(message, deliver):
        delayed.append((message, deliver)) if message.job.tokens == prompt else deliver(message)

    with lab.relay.altering(m.Generate, delay_the_repeat, to_router=False):
        repeat = lab.send(prompt)
        wait_until(lambda: delayed)
        fillers = lab.complete_all([new_prompt(2000) for _ in range(4)], max_tokens=1)
        assert first["decode_worker"] in {each["baton"]["decode_worker"] for each in fillers}
    ((message, deliver),) = delayed
    deliver(message)
    assert lab.check(prompt, repeat.result())["uncached_tokens"] > 250
    assert lab.metric("baton_mispredicted_hits_total") == before + 1


@pytest.mark.parametrize(
    ("kind", "to_router"), [(m.Acknowledge, True), (m.Acknowledge, False), (m.Filled, True), (m.Offer, False)]
)
def test_late_repeated_and_unknown_completions_are_ignored(lab, new_prompt, kind, to_router):
    seen = []

    def repeat(message, deliver):
        seen.append((message, deliver))
        deliver(message)
        if kind is m.Acknowledge:
            deliver(message)
            deliver(m.Acknowledge(message.transfer, 999))
            deliver(m.Acknowledge(12345, message.part))

    with lab.relay.altering(kind, repeat, to_router):
        assert lab.check(new_prompt(200))["route"] == "remote"
    prompt = new_prompt(200)
    with lab.relay.holding(m.Offer) as offers:  # the old ones come again in the middle of another hand-off
        pending = lab.send(prompt)
        wait_until(lambda: offers)
        for message, deliver in seen:
            deliver(message)
    assert seen
    assert lab.check(prompt, pending.result())["route"] == "remote"
