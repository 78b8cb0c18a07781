"""Under a GPU's default settings, a reply's tokens and log-probabilities are the same to the bit on every path."""

import gc
import itertools
import math

import pytest
import torch
from msgspec.structs import replace

from baton.config.load import load_config
from baton.config.schema import CacheConfig, PolicyConfig
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.in_process import InProcessCluster, reply
from tests.support.oracle import Oracle, force_widths
from tests.support.released_widths import RELEASED_WIDTHS
from tests.support.same_bits import LENGTHS, SHORT, lengthened_mini, prompt_of
from tests.support.tiered import Cluster

pytestmark = pytest.mark.gpu

SAMPLING = Sampling(max_tokens=12, temperature=0.8, top_p=0.95, seed=5, top_logprobs=2)
ALL = range(len(LENGTHS))


class Served:
    """One cluster, and what each prompt gets from it alone, cold and without drafts."""

    def __init__(self, settings):
        # Both workers share the card. Nothing here bears on the arithmetic.
        limits = [
            f"{role}.{key}" for role in ("prefill", "decode") for key in ("cache_tokens=400000", "max_running=256")
        ]
        self.config = load_config(overrides=[*settings, *limits, "transfer.timeout_s=60", "cache.host_gb=1"])
        loaded = load_model(self.config.model, self.config.speculation)
        self.cluster = InProcessCluster(loaded, self.config, poisoned=False)
        self.is_recurrent = loaded.model.cache_spec.rounds_state
        self.prompts = list(map(prompt_of, LENGTHS))
        self.short = [number for number, prompt in enumerate(self.prompts) if len(prompt) <= SHORT]
        self._salts = map(str, itertools.count())
        self.reset()
        self.alone = [self.serve([number])[0] for number in ALL]

    @property
    def decode(self):
        return next(worker for name, worker in self.cluster.workers.items() if name.startswith("decode"))

    def reset(self):
        self.cluster.router.set_policy(PolicyConfig(type="always_local"))
        force_widths(self.decode, 0)

    def generate(self, prompts, salts=None, sampling=SAMPLING, each_tick=lambda: None):
        """Cold, unless `salts` repeat earlier ones."""
        salted = zip(prompts, salts or self._salts, strict=False)
        requests = [self.cluster.submit(prompt, sampling, salt) for prompt, salt in salted]
        self.cluster.run_until(lambda: all("ended" in request.times for request in requests), each_tick)
        return requests

    def serve(self, numbers, **options):
        return self.generate([self.prompts[number] for number in numbers], **options)

    def check(self, numbers=ALL, **options):
        requests = self.serve(numbers, **options)
        assert_same(requests, [self.alone[number] for number in numbers])
        return requests


def assert_same(requests, expected):
    def bits(request):
        return reply(request), request.unread.logprobs

    assert all(len(request.unread.logprobs) == SAMPLING.max_tokens for request in requests)
    differing = [
        one.job.prompt_length for one, other in zip(requests, expected, strict=True) if bits(one) != bits(other)
    ]
    assert not differing, f"{len(differing)} of {len(requests)} replies differ; their prompts' lengths: {differing}"


@pytest.fixture(scope="module", params=["deepseek-v4.1-mini", *RELEASED_WIDTHS])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param in RELEASED_WIDTHS:
        settings = RELEASED_WIDTHS[request.param].settings(folder)
    else:
        settings = [f"model.name={lengthened_mini(request.getfixturevalue('reference_data'), folder)}"]
    served = Served(settings)
    with served.cluster:
        yield served
    served.__dict__.clear()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _reset(family):
    family.reset()


def test_replies_are_numbers_that_vary(family):
    chosen = [each.chosen for request in family.alone for each in request.unread.logprobs]
    assert all(each <= 0 for each in chosen)
    assert len(set(chosen)) > len(chosen) // 2


@pytest.mark.parametrize("size", [3, 20, 64, 256])
def test_in_a_batch(family, size):
    everyone = ALL if size == 64 else []
    family.check(everyone or list(itertools.islice(itertools.cycle(family.short[::-1]), size)))


def test_in_odd_chunks(family, monkeypatch):
    monkeypatch.setattr(family.decode.scheduler.budget, "step_tokens", 1111)
    family.check()
    monkeypatch.setattr(family.decode.scheduler.budget, "step_tokens", 77)
    family.check(family.short[-12:])


def test_without_graphs(family, monkeypatch):
    monkeypatch.setattr(family.decode.scheduler.buckets, "stream_counts", [])
    monkeypatch.setattr(family.decode.scheduler.buckets, "for_prompts", [])
    monkeypatch.setattr(family.decode.engine.runner.graphs, "_graphs", {})
    family.check([number for number, prompt in enumerate(family.prompts) if len(prompt) < 5000])


def test_by_the_remote_route(family):
    family.cluster.router.set_policy(PolicyConfig(type="always_remote"))
    assert {request.served.route for request in family.check()} == {"remote"}


def test_after_a_prefix_hit(family):
    salts = [f"hit {number}" for number in ALL]
    earlier = [prompt if len(prompt) % 2 else prompt[:-5] + [2] * 9 for prompt in family.prompts]
    family.generate(earlier, salts, Sampling(max_tokens=1))
    assert all(request.cached_tokens for request in family.check(salts=salts) if request.job.prompt_length > 2000)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_from_each_tier(family, tier, tmp_path, monkeypatch):
    settings = CacheConfig(host_gb=16) if tier == "host" else CacheConfig(host_gb=0, disk_path=str(tmp_path))
    decode = replace(family.config.decode, cache_tokens=16384, max_running=4, cuda_graphs=False)
    config = replace(family.config, cache=settings, decode=decode, prefill=replace(family.config.prefill, workers=0))
    numbers = [LENGTHS.index(length) for length in (513, 2049, 4097)]
    with Cluster(family.cluster.loaded, config, poisoned=False) as cluster:
        monkeypatch.setattr(family, "cluster", cluster)
        monkeypatch.setattr(family.decode.restores, "_compute_s", lambda start, match: math.inf)
        family.reset()
        for number in numbers:
            family.check([number], salts=[tier])
            cluster.assert_nothing_held()
            cluster.evict()
            assert family.check([number], salts=[tier])[0].served.restored_tokens
            cluster.assert_nothing_held()
            cluster.order(cluster.router.admin.flush())


def test_whatever_is_asked_about_the_prompt_or_the_reply(family):
    numbers = [number for number, prompt in enumerate(family.prompts) if len(prompt) < 5000]
    scored = family.check(numbers, sampling=replace(SAMPLING, prompt_logprobs=1))
    assert [len(each.unread.prompt_logprobs) for each in scored] == [each.job.prompt_length - 1 for each in scored]
    again = family.serve(numbers[-1:], sampling=replace(SAMPLING, prompt_logprobs=1))
    assert again[0].unread.prompt_logprobs == scored[-1].unread.prompt_logprobs
    plain = family.serve(family.short, sampling=replace(SAMPLING, top_logprobs=None))
    assert [reply(request) for request in plain] == [reply(family.alone[number]) for number in family.short]


def test_after_preemption(family):
    if family.is_recurrent:
        pytest.skip("recurrent state is promised only where no generated token is run as a prompt")
    preempted = set()

    def is_due(sequence):
        return sequence.key not in preempted and sequence.computed >= sequence.job.prompt_length + sequence.key % 6

    def preempt_each_once():
        preempted.update(sequence.key for sequence in family.cluster.preempt(family.decode, is_due))

    family.check(each_tick=preempt_each_once)
    assert len(preempted) == len(LENGTHS)


def test_with_drafts_and_in_the_turn_after(family):
    widths, salts = family.decode.engine.draft_budget.widths, [f"turn {number}" for number in ALL]
    texts = [list(request.tokens) for request in family.alone]
    Oracle(family.decode, texts, lambda text, position: (text + position) % (widths[-1] + 1))
    force_widths(family.decode, *reversed(widths))
    assert any((request.served.acceptance_length or 0) > 1 for request in family.check(salts=salts))
    family.check(family.short[-1:])
    if not family.is_recurrent:
        family.reset()
        numbers = [number for number, prompt in enumerate(family.prompts) if len(prompt) < 5000]
        turns = [texts[number] + family.prompts[-1][:1] * 200 for number in numbers]
        warm = family.generate(turns, [salts[number] for number in numbers])
        assert any(
            request.cached_tokens > len(family.prompts[number]) for request, number in zip(warm, numbers, strict=True)
        )
        assert_same(warm, family.generate(turns))


def test_after_its_worker_is_lost(family):
    if family.is_recurrent:
        pytest.skip("recurrent state is promised only where no generated token is run as a prompt")
    cluster, numbers = family.cluster, [*family.short, LENGTHS.index(4097)]

    def replace_the_worker_midway():
        generated = [len(each.tokens) - each.job.prompt_length for each in family.decode.scheduler.running]
        if "decode-0" in cluster.workers and sum(count > 3 for count in generated) > 10:
            cluster.join("decode-1", "decode", cluster.loaded, family.config)
            cluster.lose("decode-0")

    assert sum(request.served.migrations for request in family.check(numbers, each_tick=replace_the_worker_midway)) > 10
