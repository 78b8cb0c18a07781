"""A worker of each role, under the default policy."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.lab import Lab
from tests.support.served import token_ids, wait_until

MAX_RUNNING, LONG = 4, 1000


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    settings = f"decode.max_running={MAX_RUNNING}", "transfer.timeout_s=600"  # so a frozen worker is never given up
    with Lab(model, tmp_path_factory.mktemp("logs"), *settings) as lab:
        _, lab.prefill, lab.decode = (lab.start(role) for role in ("router", "prefill", "decode"))
        lab.restore()
        yield lab


def test_a_short_prompt_is_answered_while_long_ones_wait_for_a_frozen_prefill_worker(pair, baseline, new_prompt):
    long_prompts, short = [new_prompt(LONG) for _ in range(2 * MAX_RUNNING)], new_prompt(20)
    with pair.prefill.frozen():
        waiting = [pair.send(prompt) for prompt in long_prompts]
        wait_until(lambda: pair.workers("decode")[0]["requests"] == len(waiting))
        answer = pair.complete(short, timeout=60)
        assert pair.workers("decode")[0]["requests"] == len(waiting)
    answers = [answer, *(each.result() for each in waiting)]
    assert [each["baton"]["route"] for each in answers] == ["local"] + ["remote"] * len(waiting)
    assert list(map(token_ids, answers)) == list(map(token_ids, baseline.complete_all([short, *long_prompts])))


def test_eight_choices_move_one_prompt(model, baseline, new_prompt, tmp_path):
    def bytes_moved(prompt, **options):
        before, completion = lab.metric("baton_transferred_bytes_total"), lab.complete(prompt, **options)
        assert completion["choices"] == baseline.complete(prompt, **options)["choices"]
        return lab.metric("baton_transferred_bytes_total") - before

    with Lab(model, tmp_path, "policy.type=always_remote") as lab:
        for role in ("router", "prefill", "decode"):
            lab.start(role)
        lab.restore()
        assert bytes_moved(new_prompt(LONG), n=8, temperature=1, seed=1) == bytes_moved(new_prompt(LONG)) > 0


def test_a_live_worker_writes_a_profile_when_asked(pair, new_prompt):
    def has_written():
        pair.complete(new_prompt(8), max_tokens=2)
        return "wrote a profile" in pair.decode.log

    pair.decode.process.send_signal(signal.SIGUSR1)
    wait_until(has_written)
    trace = Path(re.search(r"wrote a profile to (\S+)", pair.decode.log)[1])
    assert any(event["name"].startswith("aten::") for event in json.loads(trace.read_text())["traceEvents"])
    shutil.rmtree(trace.parent)
