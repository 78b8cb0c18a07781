from collections import Counter

import pytest
import zmq
from msgspec import msgpack
from msgspec.structs import replace

from baton import messages as m
from baton import wire
from tests.support.served import wait_until


@pytest.mark.parametrize("fault", ["lost", "repeated", "reordered"])
def test_the_index_converges_without_a_resync_loop(lab, new_prompt, fault):
    prompts, events, requests = [new_prompt(100) for _ in range(4)], [], []

    def count(message, deliver):
        requests.append(message)
        deliver(message)

    with lab.relay.altering(m.SendSnapshot, count, to_router=False):
        with lab.relay.altering(m.CacheEvents, lambda message, deliver: events.append((message, deliver))):
            homes = [lab.complete(prompt)["baton"]["decode_worker"] for prompt in prompts]
            lab.wait_until_idle()
        for message, deliver in {"lost": [], "repeated": events * 2, "reordered": events[::-1]}[fault]:
            deliver(message)
        lab.complete_all([new_prompt(40) for _ in range(8)])  # later events, which reveal the gap
        lab.wait_until_idle()
        assert [lab.check(prompt)["decode_worker"] for prompt in reversed(prompts)] == homes[::-1]
    assert len(requests) == 0 if fault == "repeated" else 1 <= len(requests) <= 4
    assert fault == "repeated" or "cache events from decode" in lab.router.log


def test_a_worker_that_sends_a_frame_of_another_version_is_dropped(lab, new_prompt):
    unknown = [b"\x91\x91\xa7Unknown"]
    with lab.relay.altering(m.Admitted, lambda message, deliver: deliver(unknown.pop() if unknown else message)):
        assert lab.check(new_prompt(20))["migrations"] == 1
    wait_until(lambda: "not from a worker of this version" in lab.router.log)
    wait_until(lambda: not all(component.is_alive for component in lab.components))


def test_a_worker_of_the_first_protocol_is_ignored(lab):
    first, *_ = lab.relay.registrations.values()
    _, *fields = msgpack.decode(m.encode(replace(first, identity=replace(first.identity, id="old"))))
    with zmq.Context() as context, context.socket(zmq.DEALER) as link:
        link.linger = 0
        link.connect(wire.address("127.0.0.1", lab.config.router.worker_port))
        link.send(msgpack.encode([["Register", *fields]]))
        link.send(m.encode([m.Status()]))
        assert link.poll(60_000) and m.decode_to_worker(link.recv()) == [m.Ping()]
        assert "old" not in [worker["id"] for worker in lab.workers()]


def test_a_prefix_that_everyone_shares_still_spreads(lab, new_prompt):
    shared = new_prompt(400)
    lab.complete(shared)
    with lab.relay.holding(m.Tokens):
        requests = [lab.send(shared + new_prompt(4)) for _ in range(12)]
        wait_until(lambda: sum(worker["requests"] for worker in lab.workers("decode")) == 12)
    assert min(Counter(pending.result()["baton"]["decode_worker"] for pending in requests).most_common(2)[1:])[1] >= 4


def test_invalid_requests_and_health_checks_change_nothing(lab):
    before = lab.workers()
    for _ in range(50):
        lab.send([512]).result(400)
        lab.open("/ready").close()
    assert [(each["id"], each["state"], each["requests"]) for each in lab.workers()] == [
        (each["id"], "ready", 0) for each in before
    ]


def test_overload_is_refused_before_any_prefill_and_passes_unaided(lab, new_prompt):
    prompts = [new_prompt(100) for _ in range(24)]  # what two decode workers run and queue
    with lab.relay.holding(m.Prefill, to_router=False) as prefills:
        accepted = [lab.send(prompt) for prompt in prompts]
        wait_until(lambda: sum(worker["requests"] for worker in lab.workers("decode")) == 24)
        refused = lab.send(extra := new_prompt(100))
        refused.result(429)
        assert int(refused.headers["Retry-After"]) > 0
        lab.send(extra, timeout=0.1).result(429)
    for prompt, pending in zip(prompts, accepted, strict=True):
        lab.check(prompt, pending.result())
    assert extra not in [message.job.tokens for message in prefills]


def test_a_deadline_cancels_the_request_wherever_it_is(lab, new_prompt):
    with lab.relay.holding(m.Offer):
        lab.send(new_prompt(300), timeout=0.5).result(504)
        lab.wait_until_idle()


def test_prompts_stay_out_of_logs(lab):
    secret = "the launch code is 0000 "
    lab.complete(secret * 10)
    lab.send(secret, top_p=7).result(400)
    assert not any("launch code" in component.log for component in lab.components)
