import time

import pytest
import torch

from baton import messages as m
from tests.support.served import wait_until


def failures(lab, reason):
    return lab.metric("baton_failed_handoffs_total", reason=reason)


def test_a_backlog_longer_than_the_timeout_is_no_failure(lab, new_prompt):
    prompt = new_prompt(300)
    with lab.relay.holding(m.Offer) as offers:
        pending = lab.send(prompt)
        wait_until(lambda: offers)
        time.sleep(1.5 * lab.config.transfer.timeout_s)
    assert lab.check(prompt, pending.result())["route"] == "remote"


@pytest.mark.skipif(torch.cuda.is_available(), reason="writes to a staging buffer in host memory")
@pytest.mark.parametrize("part", [0, 5])
def test_a_corrupted_parcel_is_detected_counted_and_recomputed(lab, new_prompt, part):
    def flip_a_bit(offer, deliver):
        if offer.part == part:
            (busy,) = (worker for worker in lab.workers("prefill") if worker["requests"])
            with open(f"/proc/{busy['pid']}/mem", "r+b", buffering=0) as memory:
                place = memory.seek(lab.relay.registrations[busy["id"]].endpoint.address + offer.offset + 1001)
                byte = memory.read(1)[0]
                memory.seek(place)
                memory.write(bytes([byte ^ 1]))
        deliver(offer)

    prompt, before = new_prompt(300), failures(lab, "checksum_mismatch")
    with lab.relay.altering(m.Offer, flip_a_bit):
        served = lab.check(prompt, logprobs=0)
    assert (served["route"], served["reason"], served["transferred_bytes"]) == ("local", "checksum_mismatch", 0)
    assert failures(lab, "checksum_mismatch") == before + 1
    assert lab.check(prompt + new_prompt(3))["route"] == "local"  # on what was recomputed


def test_a_slot_that_was_reused_before_its_read_gives_no_output(lab, new_prompt):
    """The sender is told that parcels have been read, and fills their slots again. Only then are they offered."""
    prompt, routes = new_prompt(300), {}

    def remember(message, deliver):
        routes["to_prefill"] = deliver
        deliver(message)

    with lab.relay.altering(m.Prefill, remember, to_router=False), lab.relay.holding(m.Offer) as offers:
        pending = lab.send(prompt)
        wait_until(lambda: len(offers) == 2)
        for offer in offers[:2]:
            routes["to_prefill"](m.Acknowledge(offer.transfer, offer.part))
        wait_until(lambda: len(offers) == 4)
    assert lab.check(prompt, pending.result())["reason"] == "checksum_mismatch"


def test_a_parcel_of_another_hand_off_is_refused(lab, new_prompt):
    prompts = [new_prompt(100), new_prompt(100)]
    with lab.relay.holding(m.Offer) as offers:
        requests = [lab.send(prompt) for prompt in prompts]
        wait_until(lambda: len({offer.transfer for offer in offers}) == 2)
        first, second = (offer for offer in offers if offer.part == 0)
        first.transfer, second.transfer = second.transfer, first.transfer
    for prompt, pending in zip(prompts, requests, strict=True):
        assert lab.check(prompt, pending.result())["reason"] == "bad_offer"


def test_a_prompt_that_can_never_fit_is_refused_at_once(lab, new_prompt):
    with lab.relay.holding(m.Generate, to_router=False) as sent:
        error = lab.send(new_prompt(2049)).result(400)["error"]
    assert "2048" in error["message"].replace(",", "")
    assert not sent
