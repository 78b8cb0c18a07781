import ctypes
import json
import os
import signal
from contextlib import ExitStack

import pytest

from baton import messages as m
from tests.support.relay import stopping_after
from tests.support.served import joined, token_ids, wait_until

_PTRACE_SEIZE, _PTRACE_INTERRUPT, _WAIT_ALL = 0x4206, 0x4207, 0x40000000


def busy(lab, role):
    wait_until(lambda: any(worker["requests"] for worker in lab.workers(role)))
    return lab.component(next(worker["id"] for worker in lab.workers(role) if worker["requests"]))


def whole(completion):
    return joined([completion])


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_hand_off_moves_to_another_prefill_worker(lab, new_prompt, fault):
    prompt, other = new_prompt(300), new_prompt(20)
    with ExitStack() as stack:
        with lab.relay.holding(m.Acknowledge) as acknowledged:
            pending = lab.send(prompt)
            wait_until(lambda: acknowledged)  # some parcels have arrived, and more are to come
            victim = busy(lab, "prefill")
            victim.kill() if fault == "killed" else stack.enter_context(victim.frozen())
            lab.check(other)  # others go on meanwhile
        served = lab.check(prompt, pending.result())
        assert served["route"] == "remote"
        assert lab.component(served["prefill_worker"]) is not victim


def test_with_no_prefill_worker_left_requests_run_locally_and_cancelled_ones_are_reclaimed(lab, new_prompt):
    kept, left = new_prompt(300), new_prompt(300)
    prefills = [component for component in lab.components if component.role == "prefill"]
    with prefills[0].frozen(), ExitStack() as stack:
        wait_until(lambda: len(lab.workers("prefill")) == 1)
        stack.enter_context(prefills[1].frozen())
        pending, leaving = lab.send(kept), lab.send(left)
        wait_until(lambda: sum(worker["requests"] for worker in lab.workers("prefill")) == 2)
        leaving.leave()
        assert lab.check(kept, pending.result())["reason"] == "prefill_worker_lost"
        assert lab.check(new_prompt(100))["reason"] == "no_prefill_worker"


@pytest.mark.parametrize("second", ["prefill", "decode"])
def test_a_second_prefill_worker_is_the_last_but_a_whole_node_counts_once(lab, new_prompt, second):
    prompt = new_prompt(300)
    with lab.relay.holding(m.Acknowledge) as acknowledged:
        pending = lab.send(prompt)
        for turn, role in enumerate(("prefill", second), 1):
            wait_until(lambda turn=turn: len({each.transfer for each in acknowledged}) == turn)
            busy(lab, role).kill()
            wait_until(lambda turn=turn: len(lab.workers()) == 4 - turn)
    if second == "prefill":
        assert "2 workers were lost" in pending.result(503)["error"]["message"]
    else:
        assert lab.check(prompt, pending.result())["migrations"] == 1


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_stream_outlives_its_decode_worker(lab, baseline, new_prompt, fault):
    """With its seed, limit and penalties, and in the middle of what may become its stop string."""
    prompt = new_prompt(100)
    options = {"max_tokens": 60, "temperature": 1, "seed": 5, "frequency_penalty": 1.5, "repetition_penalty": 1.3}
    text = baseline.complete(prompt, **options | {"max_tokens": 20})["choices"][0]["text"]
    options["stop"] = [text[len(text) // 4 :][:-3] + "never said"]
    with stopping_after(lab, 12) as stopped, ExitStack() as stack:
        pending = lab.send(prompt, stream=True, **options)
        wait_until(lambda: stopped)
        victim = busy(lab, "decode")
        victim.kill() if fault == "killed" else stack.enter_context(victim.frozen())
        events = pending.result()
    assert joined(events) == whole(baseline.complete(prompt, **options))
    assert events[-1]["baton"]["migrations"] == 1


def test_a_grammar_survives_a_drain(lab, baseline, new_prompt):
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 12, "maxItems": 12}
    options = {"max_tokens": 200, "temperature": 1, "seed": 3, "ignore_eos": False}
    options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    prompt = new_prompt(100)
    with stopping_after(lab, 9) as stopped:
        pending = lab.send(prompt, stream=True, **options)
        wait_until(lambda: stopped)
        victim = busy(lab, "decode")
        victim.process.terminate()
        events = pending.result()
    assert victim.process.wait() == 0
    assert joined(events) == whole(baseline.complete(prompt, **options))
    assert len(json.loads(joined(events)[1])) == 12


def test_a_request_that_loses_two_workers_gets_an_error_and_a_bystander_waits_for_a_third(lab, baseline, new_prompt):
    bystander = new_prompt(20)
    with stopping_after(lab, 5, 5, 5) as stopped:
        pending = lab.send(new_prompt(20), max_tokens=60, stream=True)
        wait_until(lambda: len(stopped) == 1)
        first = busy(lab, "decode")
        first.kill()
        wait_until(lambda: len(stopped) == 2)
        waiting = lab.send(bystander, max_tokens=60)
        wait_until(lambda: len(stopped) == 3)
        busy(lab, "decode").kill()
        *tokens, last = pending.result()
        assert "2 workers were lost" in last["error"]["message"]
        assert len(joined(tokens)[0]) >= 10
        lab.call("/ready", status=503)
        lab.send(bystander).result(503)
        first.start()
        assert lab.check(bystander, waiting.result(), max_tokens=60)["migrations"] == 1


def test_a_worker_that_was_already_dead_does_not_count_against_a_request_that_moves_to_it(lab, new_prompt):
    prompt = new_prompt(20)
    with stopping_after(lab, 5) as stopped:
        pending = lab.send(prompt, max_tokens=60)
        wait_until(lambda: stopped)
        first = busy(lab, "decode")
        (second,) = (each for each in lab.components if each.role == "decode" and each is not first)
        with second.frozen():
            first.kill()
            wait_until(lambda: not lab.workers("decode"))
        assert lab.check(prompt, pending.result(), max_tokens=60)["migrations"] == 2


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_draining_worker_finishes_what_it_has_and_takes_no_more(lab, new_prompt, role):
    prompt = new_prompt(300)
    with lab.relay.holding(m.Acknowledge) as acknowledged:
        pending = lab.send(prompt)
        wait_until(lambda: acknowledged)
        leaving = busy(lab, role)
        leaving.process.terminate()
        wait_until(lambda: any(worker["state"] == "draining" for worker in lab.workers()))
        (name,) = (worker["id"] for worker in lab.workers() if worker["state"] == "draining")
        assert lab.check(prompt[:30])["decode_worker"] != name
    served = lab.check(prompt, pending.result())
    assert served["route"] == "remote"
    assert served[f"{role}_worker"] == name or (role == "decode" and served["pulled_bytes"])  # a stream may move
    assert leaving.process.wait() == 0


def test_a_draining_router_finishes_its_streams_and_its_successor_knows_every_cache(lab, new_prompt):
    prompt, known = new_prompt(100), [new_prompt(200) for _ in range(4)]
    homes = [lab.check(each)["decode_worker"] for each in known]
    with lab.relay.holding(m.Tokens) as held:
        pending = lab.send(prompt)
        wait_until(lambda: held)
        lab.router.process.terminate()
        wait_until(lambda: lab.open("/ready").status == 503)
        lab.send(prompt).result(503)
    lab.check(prompt, pending.result())
    assert lab.router.process.wait() == 0
    lab.restore()
    for each, home in reversed(list(zip(known, homes, strict=True))):
        served = lab.check(each)
        assert (served["route"], served["decode_worker"]) == ("local", home)


def test_workers_drop_the_requests_of_a_killed_router(lab, new_prompt):
    def drops():
        return sum(component.log.count("dropping its 1 requests") for component in lab.components)

    before = drops()
    with lab.relay.holding(m.Offer) as offers:
        pending = lab.send(new_prompt(300))
        wait_until(lambda: offers)
        lab.router.kill()
    pending.leave()
    lab.restore()
    assert drops() == before + 2


def test_a_wedged_worker_ends_itself_and_readiness_fails(model, tiny_settings, new_prompt, tmp_path, shared_lab):
    """Only the engine's thread stops, so the worker still answers heartbeats."""
    with type(shared_lab)(model, tmp_path, *tiny_settings, "decode.stall_s=2", "router.wait_for_worker_s=0.1") as lab:
        lab.start("router")
        worker = lab.start("decode")
        lab.restore()
        assert token_ids(lab.complete(new_prompt(8)))
        for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
            assert ctypes.CDLL(None).ptrace(request, worker.process.pid, 0, 0) == 0
        assert os.WSTOPSIG(os.waitpid(worker.process.pid, _WAIT_ALL)[1]) == signal.SIGTRAP
        assert "lost" in lab.send(new_prompt(8)).result(503)["error"]["message"]
        lab.call("/ready", status=503)
        assert "most recent call first" in worker.log
