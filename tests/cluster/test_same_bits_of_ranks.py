"""Workers of two ranks, which share the GPU, give a request the same bits however it is served.

A CPU takes the same paths with the shorter prompts, and promises only the tokens.
"""

import itertools
import os
import signal

import pytest

from tests.support.families import EXACT
from tests.support.same_bits import LENGTHS, SHORT, lengthened_mini, prompt_of
from tests.support.served import serve, token_ids, wait_until

pytestmark = pytest.mark.thorough

ROLES = "prefill", "decode"
LAYOUTS = {"by heads": [], "by tokens": ["prefill.attention_cp=true", "decode.attention_dp=true"]}
SETTINGS = [f"{role}.{key}" for role in ROLES for key in ("tp=2", "ep=2", "max_running=256", "cache_tokens=400000")]
SETTINGS += ["policy.max_local_prefill_tokens=100", "speculation.shorten=false", "cache.host_gb=1"]
OPTIONS = {"max_tokens": 12, "temperature": 0.8, "top_p": 0.95, "seed": 5, "logprobs": 2}
LONG_REPLY = 140  # crosses a block, so that a full pool must preempt


class Layout:
    """What each prompt gets from one worker: cold, without drafts, and alone if its reply is short."""

    def __init__(self, model, settings, device):
        self._on_gpu, self._salts = device.type == "cuda", map(str, itertools.count())
        self._arguments = model, *SETTINGS, *settings, *([] if self._on_gpu else EXACT)
        self.lengths = [length for length in LENGTHS if self._on_gpu or length <= SHORT]
        self.short = [length for length in self.lengths if length <= SHORT]
        self.few = self.short[-24:]
        with self.serve("prefill.workers=0", "speculation.method=none") as served:
            self.alone = {length: self.ask(served, [length])[0] for length in self.lengths}
            self.long_replies = self.ask(served, self.few, max_tokens=LONG_REPLY)

    def serve(self, *settings):
        return serve(*self._arguments, *settings)

    def send(self, served, prompts, salt=None, **options):
        """Cold, unless the salt repeats."""
        return [served.send(each, cache_salt=salt or next(self._salts), **OPTIONS | options) for each in prompts]

    def ask(self, served, lengths, **options):
        return [each.result() for each in self.send(served, map(prompt_of, lengths), **options)]

    def check(self, served, lengths, **options):
        replies = self.ask(served, lengths, **options)
        self.assert_same(replies, [self.alone[length] for length in lengths])
        return replies

    def assert_same(self, replies, expected):
        for reply, other in zip(replies, expected, strict=True):
            count, where = len(token_ids(other)), f"a prompt of {other['usage']['prompt_tokens']} tokens"
            ours, theirs = (each["choices"][0]["logprobs"]["token_logprobs"][-count:] for each in (reply, other))
            assert token_ids(reply)[-count:] == token_ids(other), where
            assert ours == theirs or not self._on_gpu, where


def total(replies, key):
    return sum(each["baton"][key] for each in replies)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request, reference_data, device, tmp_path_factory):
    return Layout(lengthened_mini(reference_data, tmp_path_factory.mktemp("model")), LAYOUTS[request.param], device)


@pytest.fixture(scope="class")
def served(layout):
    with layout.serve(*(f"{role}.step_tokens=555" for role in ROLES)) as served:
        yield served


class TestWithBothRolesInOddChunks:
    def test_by_both_routes_and_with_drafts(self, layout, served):
        replies = layout.check(served, layout.lengths)
        assert {each["baton"]["route"] for each in replies} == {"local", "remote"}
        assert any((each["baton"]["acceptance_length"] or 0) > 1 for each in replies)

    @pytest.mark.parametrize("size", [1, 3, 20, 256])
    def test_in_a_batch(self, layout, served, size):
        layout.check(served, list(itertools.islice(itertools.cycle(layout.short[::-1]), size)))

    def test_after_a_prefix_hit(self, layout, served):
        layout.ask(served, layout.lengths, salt="hit", max_tokens=1)
        assert any(map(cached, layout.check(served, layout.lengths, salt="hit")))

    def test_as_a_second_turn(self, layout, served):
        first = layout.ask(served, layout.few, salt="turn", max_tokens=LONG_REPLY)
        layout.assert_same(first, layout.long_replies)
        turns = [prompt_of(n) + token_ids(each) + prompt_of(99) for n, each in zip(layout.few, first, strict=True)]
        warm, cold = ([each.result() for each in layout.send(served, turns, salt)] for salt in ("turn", None))
        assert any(cached(each) > length for each, length in zip(warm, layout.few, strict=True))
        layout.assert_same(warm, cold)

    def test_with_echo(self, layout, served):
        lengths = [length for length in layout.lengths if length < 5000]
        for length, reply in zip(lengths, layout.check(served, lengths, echo=True), strict=True):
            assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == length + OPTIONS["max_tokens"]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_after_preemption_and_from_each_tier(layout, tier, tmp_path):
    lengths = [257, 513]
    settings = ["cache.host_gb=0", f"cache.disk_path={tmp_path}"] if tier == "disk" else []
    with layout.serve("prefill.workers=0", "decode.cache_tokens=2048", *settings) as served:
        layout.check(served, lengths, salt="kept")
        layout.assert_same(layout.ask(served, layout.few, max_tokens=LONG_REPLY), layout.long_replies)
        wait_until(lambda: served.metric("baton_worker_preemptions"), 5)
        assert total(layout.check(served, lengths, salt="kept"), "restored_tokens")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["lost", "drained"])
def test_on_another_worker(layout, ending):
    with layout.serve("prefill.workers=0", "decode.workers=2") as served:
        pending = layout.send(served, map(prompt_of, layout.few), max_tokens=LONG_REPLY)
        wait_until(lambda: served.metric("baton_inter_token_seconds_count") > 5 * len(pending))
        os.kill(max(served.workers(), key=lambda worker: worker["requests"])["pid"], ending)
        replies = [each.result() for each in pending]
    assert total(replies, "migrations")
    layout.assert_same(replies, layout.long_replies)
