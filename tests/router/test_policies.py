"""Policies and the choice of workers, with a real router and workers that are only messages."""

import random
import sys

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from baton import messages as m
from baton.cache.hashing import BlockHashes
from baton.cache.spec import CacheSpec, Field, Group
from baton.config.load import load_config
from baton.config.schema import PolicyConfig
from baton.engine.step_time import StepShape, StepTimeModel
from baton.errors import ConfigError
from baton.router.core import Router
from baton.router.generation import Generation
from baton.sampling import Sample, Sampling

SPEC = CacheSpec(16, (Group("kv", "history", (Field("kv", (250,), "float32"),)),))  # 1 kB a token
NIMBLE = m.Pace(step_s=0.01, token_s=25e-6, pair_s=0, decode_s=0)  # 1,400 tokens fit in 45 ms
SLUGGISH = replace(NIMBLE, step_s=0.09)  # none do


class Cluster:
    def __init__(self, *settings, prefill=1, decode=1, pace=None, link=50e9, decode_name="decode"):
        self.now, self.sent = 0.0, []
        config = load_config(overrides=settings)
        self.router = Router(config, lambda link, message: self.sent.append(message), clock=lambda: self.now)
        self._status = m.Status(pace=pace, decode_step_s=0.01, links={f"prefill{n}": link for n in range(prefill)})
        for role, count in ("prefill", prefill), ("decode", decode):
            for name in (f"{decode_name if role == 'decode' else role}{number}" for number in range(count)):
                identity, endpoint = m.Identity(name, role, "here", 0), m.Endpoint(b"", 0, 1 << 20, None)
                self.tell(name, m.Register(identity, {}, SPEC, 1000, 1 << 20, 64, 64, endpoint))
                self.report(name)

    def tell(self, worker, message):
        self.router.on_message(worker.encode(), message)

    def report(self, worker, **changes):
        self.tell(worker, replace(self._status, **changes))

    def cache(self, worker, prompt):
        self.tell(worker, m.CacheEvents(1, True, {"kv": BlockHashes(prompt, 16, "").span(0, len(prompt) // 16)}, {}))

    def ask(self, prompt, reply=1000, cached=0):
        """As far as its admission."""
        prompt = prompt if isinstance(prompt, list) else [len(self.sent)] * prompt
        request = self.router.submit(Generation(prompt, Sampling(max_tokens=reply)))
        bypass = self.last(m.Generate).bypass
        wanted = None if bypass is None or bypass.applies(len(prompt), cached) else {"kv": [0]}
        self.tell(request.decode.id, m.Admitted(request.id, cached, wanted, len(prompt), cached))
        return request

    def stream(self, reply, gaps=()):
        """A request that is generating on the decode worker."""
        request = self.ask(1, reply)
        for gap in (0, *gaps):
            self.now += gap
            self.tell(request.decode.id, m.Tokens(request.id, Sample([1]), None))
        self.report(request.decode.id, newest={request.id >> m.ID_BITS: request.id})

    def last(self, kind):
        return next(message for message in reversed(self.sent) if isinstance(message, kind))


def outcome(request):
    return "remote" if request.handoff else "local", request.served.reason


def test_the_threshold_is_inclusive_and_a_cold_short_prompt_has_its_own_reason():
    cluster = Cluster("policy.type=threshold", "policy.max_local_prefill_tokens=40", "policy.remote_without_match=true")
    assert outcome(cluster.ask(56, cached=16)) == ("local", "short_suffix")
    assert outcome(cluster.ask(57, cached=16)) == ("remote", "long_suffix")
    assert outcome(cluster.ask(40)) == ("remote", "no_match")
    assert outcome(cluster.ask(41)) == ("remote", "long_suffix")


def test_adaptive_uses_the_threshold_on_an_idle_worker_until_it_has_measurements():
    cluster = Cluster("policy.type=adaptive")
    assert [outcome(cluster.ask(512)) for _ in range(2)] == [("local", "unmeasured"), ("remote", "unmeasured")]


def test_adaptive_takes_what_saves_more_than_its_streams_lose_and_more_as_the_prefill_queue_grows():
    def route(length, queued):
        cluster = Cluster("policy.type=adaptive", pace=NIMBLE)
        cluster.stream(1000)
        cluster.report("prefill0", queued_tokens=queued)
        request = cluster.ask(length)
        assert 1390 <= cluster.last(m.Generate).chunk_tokens <= 1400
        return outcome(request)

    assert route(1300, queued=0) == ("remote", "protects_streams")
    assert route(1300, queued=2000) == ("local", "short_suffix")
    assert route(9000, queued=0) == ("remote", "long_suffix")
    assert route(9000, queued=8000) == ("remote", "protects_streams")
    assert route(9000, queued=16000) == ("local", "sooner_locally")


@pytest.mark.parametrize(("name", "limit"), [("decode", 8192), ("decode.", 0)], ids=["workers", "ranks"])
def test_an_idle_rank_spares_the_streams_of_its_siblings(name, limit):
    cluster = Cluster("policy.type=adaptive", pace=SLUGGISH, decode=2, decode_name=name)
    cluster.stream(1000)
    request = cluster.ask(4000)
    assert (request.decode.id, request.served.local_limit) == (f"{name}1", limit)
    assert outcome(request) == (("local", "short_suffix") if limit else ("remote", "protects_streams"))


def test_adaptive_sends_a_long_prompt_to_an_idle_prefill_worker_even_if_the_decode_worker_is_idle_too():
    assert outcome(Cluster("policy.type=adaptive", pace=NIMBLE).ask(8192)) == ("local", "short_suffix")
    assert outcome(Cluster("policy.type=adaptive", pace=NIMBLE).ask(30_000)) == ("remote", "long_suffix")


@pytest.mark.parametrize(
    ("reply", "gaps", "queued", "expected"),
    [
        (1000, [], 0, ("remote", "protects_streams")),
        (150, [], 80_000, ("local", "sooner_locally")),  # one stall in 149 gaps is not the 99th percentile
        (100, [], 80_000, ("remote", "late_anyway")),
        (150, [0.2], 80_000, ("remote", "late_anyway")),
        (150, [0.2, 0.2], 80_000, ("local", "sooner_locally")),  # it has missed its target already
        (100, [], 400_000, ("local", "prefill_overrun")),
    ],
)
def test_adaptive_stalls_a_stream_only_to_rescue_a_request(reply, gaps, queued, expected):
    cluster = Cluster("policy.type=adaptive", pace=SLUGGISH)
    cluster.stream(reply, gaps)
    cluster.report("prefill0", queued_tokens=queued)
    request = cluster.ask(300)
    assert outcome(request) == expected
    assert not request.handoff or cluster.last(m.Prefill).yields == (expected[1] == "late_anyway")


@pytest.mark.parametrize(("length", "expected"), [(8000, ("prefill0", False)), (100_000, ("prefill1", True))])
def test_only_a_late_prompt_avoids_a_worker_whose_backlog_yields(length, expected):
    cluster = Cluster("policy.type=adaptive", prefill=2, pace=SLUGGISH)
    cluster.stream(10)
    cluster.report("prefill0", queued_tokens=90_000, yielding_tokens=90_000)
    cluster.report("prefill1", queued_tokens=30_000)
    request = cluster.ask(length)
    assert (request.served.prefill_worker, request.rule.yields) == expected


def test_a_decision_carries_its_estimates_and_their_error_is_counted():
    def ratios():
        return REGISTRY.get_sample_value("baton_prediction_ratio_sum", {"route": "local"}) or 0

    cluster, before = Cluster("policy.type=threshold", pace=NIMBLE, link=1e9), ratios()
    cluster.report("prefill0", queued_tokens=1000)
    request = cluster.ask(400)
    served = request.served
    assert (served.local_limit, served.estimated_local_s) == (512, pytest.approx(0.01 + 400 * 25e-6))
    assert served.estimated_remote_s == pytest.approx(0.01 + 1400 * 25e-6 + 400e3 / 1e9)
    cluster.now += 0.03
    cluster.tell("decode0", m.Tokens(request.id, Sample([1]), None))
    assert ratios() - before == pytest.approx(1.5)


def test_the_load_from_other_routers_counts_and_our_own_counts_once():
    cluster = Cluster("policy.type=always_remote", prefill=2, decode=2)
    cluster.report("decode0", running=5)
    cluster.report("prefill0", queued_tokens=5000)
    request = cluster.ask(1000)
    prefill = request.handoff.source
    assert (request.decode.id, prefill.id, prefill.queued_tokens) == ("decode1", "prefill1", 1000)
    cluster.report("prefill1", queued_tokens=70)  # sent before ours arrived
    assert prefill.queued_tokens == 1070
    cluster.report("prefill1", queued_tokens=1070, newest={request.id >> m.ID_BITS: request.handoff.id})
    assert prefill.queued_tokens == 1070


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_prefix_that_everyone_shares_is_followed_at_first_and_then_spreads(is_cached):
    cluster, shared = Cluster("policy.type=always_remote", prefill=3, decode=3), [7] * 1600
    for worker in ("prefill0", "decode0") if is_cached else ():
        cluster.cache(worker, shared)
    requests = [cluster.ask(shared + [number] * 400) for number in range(60)]
    prefills, decodes = [each.handoff.source.id for each in requests], [each.decode.id for each in requests]
    assert len(set(prefills[:4])) == 1
    assert all(workers.count(each) >= 12 for workers in (prefills, decodes) for each in set(workers))
    assert len(set(prefills)) == len(set(decodes)) == 3


@pytest.mark.parametrize(
    ("pull", "link", "cached", "pulls"),
    [("auto", 50e9, 8000, True), ("auto", 30e6, 8000, False), ("auto", 50e9, 320, False), ("never", 50e9, 8000, False)],
)
def test_a_pull_is_offered_when_it_beats_computing(pull, link, cached, pulls):
    cluster = Cluster("policy.type=always_remote", f"policy.pull={pull}", pace=NIMBLE, link=link)
    cluster.ask(10_000, cached=cached)
    assert bool(cluster.last(m.Prefill).pull) == pulls


def test_the_meter_finds_a_workers_pace_despite_stray_slow_steps_and_lets_it_lapse():
    meter, draw = StepTimeModel(), random.Random(0)
    for step in range(200):
        tokens, decodes, context = 2 ** draw.randrange(4, 14), draw.randrange(32), draw.randrange(50_000)
        seconds = 0.02 + tokens * (25e-6 + context * 2e-10) + decodes * 1e-4
        meter.record(StepShape(decodes, 0, 1, tokens, tokens * context, 0, 1), 0, seconds * (1 if step % 40 else 30))
    assert meter.pace.step_s == pytest.approx(0.02, rel=0.05)
    assert meter.pace.token_s_at(25_000) == pytest.approx(30e-6, rel=0.05)
    for _ in range(4000):
        meter.record(StepShape(4, 0, 0, 0, 0, 0, 4), 0, 0.01)
    assert (meter.pace, meter.decode_step_s) == (None, 0.01)


PLUGINS = """
from baton.router.policy import Policy, Rule
class Halves(Policy):
    def rule(self, situation):
        return Rule(situation.length // 2, "mostly_cached", "mostly_new")
class Raises(Policy):
    def rule(self, situation):
        raise KeyError("oops")
class Fractional(Policy):
    def rule(self, situation):
        return Rule(situation.length / 2)
class Unfinished(Policy):
    pass
class Stranger:
    pass
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGINS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


def test_a_plugin_decides_and_outlives_a_bad_reload(plugins, caplog):
    cluster = Cluster("policy.type=plugin", "policy.plugin=mine:Halves")
    cluster.router.set_policy(PolicyConfig(type="plugin", plugin="mine:Missing"))
    assert "kept the policy as it was: policy.plugin: mine has no Missing" in caplog.text
    assert outcome(cluster.ask(64, cached=32)) == ("local", "mostly_cached")
    assert outcome(cluster.ask(64, cached=16)) == ("remote", "mostly_new")


@pytest.mark.parametrize(("name", "cause"), [("Raises", "oops"), ("Fractional", "limit must be None or an int")])
def test_a_plugin_that_fails_gives_way_to_the_threshold(plugins, caplog, name, cause):
    cluster = Cluster("policy.type=plugin", f"policy.plugin=mine:{name}")
    assert [outcome(cluster.ask(n)) for n in (512, 513)] == [("local", "policy_failed"), ("remote", "policy_failed")]
    assert len(caplog.records) == 1 and cause in caplog.text


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("", "expected package.module:Class"),
        ("mine.Halves", "expected package.module:Class"),
        ("nowhere:Halves", "cannot import nowhere"),
        ("mine:Stranger", "not a subclass of baton.router.policy.Policy"),
        ("mine:Unfinished", "abstract"),
    ],
)
def test_a_plugin_that_cannot_be_loaded_is_named(plugins, name, error):
    with pytest.raises(ConfigError, match=error):
        Cluster("policy.type=plugin", f"policy.plugin={name}")
