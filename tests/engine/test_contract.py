"""What every family in `FAMILIES` must do: give the result of an uninterrupted run, however it is served.

This half compares tiny float32 checkpoints with a run that has no engine. `test_same_bits.py` compares bits on a GPU.
"""

import random

import pytest
import torch

from baton.config.load import load_config
from baton.models import registry
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.direct import DirectRunner
from tests.support.families import EXACT, FAMILIES
from tests.support.in_process import SMALL, InProcessCluster, reply
from tests.support.oracle import Oracle, force_widths
from tests.support.recording import record_calls
from tests.support.released_widths import RELEASED_WIDTHS

CHUNK = 23
REPLY = 18  # crosses a block, so every prompt length puts some boundary inside the reply
GREEDY = Sampling(max_tokens=REPLY, top_logprobs=4)
FEATURES = ("chunked", "hit", "preempted", "transferred", "drafted")
# None, each alone, all but each, and all: any two, three or four features meet in one of these.
COMBINATIONS = [(), *((each,) for each in FEATURES), *(FEATURES[:n] + FEATURES[n + 1 :] for n in range(6))]
# The engine knows a family only by its cache groups, and these have each kind: history, recurrent state and replay.
for_each_kind_of_cache = pytest.mark.thorough_except("llama", "qwen3.5-moe", "deepseek-v4.1-replay")
for_one_family = pytest.mark.thorough_except("llama")  # the fault simulation has these cases for every kind
CASES = [pytest.param(each, marks=for_one_family) for each in COMBINATIONS[:-1]] + [FEATURES]
FOLLOW_UPS = [(3, True), *(pytest.param(40, kept, marks=pytest.mark.thorough) for kept in (True, False))]


class Family:
    def __init__(self, folder, settings, thorough):
        self.settings = [f"model.name={folder}", *EXACT, *SMALL, *settings]
        config = load_config(overrides=self.settings)
        self.loaded = load_model(config.model, config.speculation)
        self.spec = spec = self.loaded.model.cache_spec
        block = spec.block_tokens
        edges = {2, CHUNK, block, 2 * block, spec.replay_tail + 2 * block}
        edges |= {2 * CHUNK, 4 * block} if thorough else set()
        edges |= {group.lookback + 1 for group in spec.groups} | {group.stride for group in spec.groups}
        edges |= {field.tokens_per_row for group in spec.groups for field in group.fields}
        lengths = sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0})
        self.prompts = [self.tokens(length, seed=length) for length in lengths]
        self.drafts = []  # of the checkpoint's draft model, after each reply token
        self.expected = self.uninterrupted(self.prompts, drafts=self.drafts)

    def tokens(self, count, seed):
        return random.Random(seed).choices(range(3, 500), k=count)

    def cluster(self, *settings):
        return InProcessCluster(self.loaded, load_config(overrides=[*self.settings, *settings]))

    def uninterrupted(self, prompts, steps=REPLY, drafts=None):
        """Log-probabilities [prompts, steps, vocabulary] of greedy decoding, without the engine."""
        direct = DirectRunner(self.loaded.model, self.loaded.device, sequences=len(prompts))
        direct.floors = [self.spec.replay_floor(len(prompt)) for prompt in prompts]
        logits = [torch.stack([direct.step({row: prompt})[-1] for row, prompt in enumerate(prompts)])]
        while len(logits) < steps:
            anchors = dict(enumerate(logits[-1].argmax(-1).tolist()))
            if drafts is not None and self.loaded.model.drafter:
                drafts.append(direct.draft(anchors)[0].tolist())
            logits.append(direct.step({row: [token] for row, token in anchors.items()}))
        return torch.stack(logits, 1).log_softmax(-1).cpu()

    def oracle(self, worker, accepted):
        replies = self.expected.argmax(-1).tolist()
        return Oracle(worker, [prompt + reply for prompt, reply in zip(self.prompts, replies, strict=True)], accepted)

    def assert_own_drafts(self, oracle):
        """Wrong draft state never changes the output, so compare the drafts themselves."""
        own = oracle.own_drafts.tolist()
        for number, prompt in enumerate(self.prompts):
            made = {step: each for step in range(REPLY - 1) if (each := own[number][len(prompt) + step])[0] >= 0}
            assert made, f"prompt of {len(prompt)} tokens"
            if self.drafts:
                assert made == {step: self.drafts[step][number] for step in made}, f"prompt of {len(prompt)} tokens"


# V4.1 without replay is a setting, which tests/engine/test_images.py and test_replay_modes.py also serve.
@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.thorough] * (name == "deepseek-v4.1")) for name in FAMILIES],
)
def family(request, thorough, tmp_path_factory):
    checkpoint, settings = FAMILIES[request.param]
    return Family(checkpoint(tmp_path_factory.mktemp("checkpoint")), settings, thorough)


def assert_equal(requests, expected):
    for request, logprobs in zip(requests, expected, strict=True):
        where = f"prompt of {request.job.prompt_length} tokens"
        assert reply(request) == logprobs.argmax(-1).tolist(), where
        served = torch.tensor([each.top_values for each in request.unread.logprobs])
        assert (served - logprobs.topk(4).values).abs().max() <= 1e-4, where


def test_every_family_also_has_its_bits_compared():
    compared = {registry.FAMILIES[each.config["model_type"]] for each in RELEASED_WIDTHS.values()}
    assert compared == set(registry.FAMILIES.values())


@pytest.mark.parametrize("features", CASES, ids=lambda features: "+".join(features) or "plain")
def test_equals_an_uninterrupted_run(family, features):
    remote = "transferred" in features
    settings = [f"policy.type=always_{'remote' if remote else 'local'}", f"prefill.workers={int(remote)}"]
    if "chunked" in features:
        settings += [f"prefill.step_tokens={CHUNK}", f"decode.step_tokens={CHUNK}"]
    preempted = set()

    def preempt_each_once():
        for name, worker in cluster.workers.items():

            def is_due(sequence, name=name):
                prompt_length = sequence.job.prompt_length
                turn = prompt_length // 2 if name == "prefill-0" else prompt_length + prompt_length % (REPLY - 9) - 1
                return (name, sequence.key) not in preempted and sequence.computed >= max(turn, 1)

            preempted.update((name, sequence.key) for sequence in cluster.preempt(worker, is_due))

    with family.cluster(*settings) as cluster:
        decode, drafts = cluster.workers["decode-0"], family.loaded.drafts
        if "drafted" in features:
            most = 2 if "preempted" in features else drafts  # or a reply could end before its turn came
            oracle = family.oracle(decode, lambda text, position: (text + position) % (most + 1))
        force_widths(decode, *(reversed(decode.engine.draft_budget.widths) if "drafted" in features else [0]))
        if "hit" in features:  # some whole, and some that diverge shortly before the end
            earlier = [prompt if len(prompt) % 2 else prompt[:-5] + [2] * 9 for prompt in family.prompts]
            cluster.generate(earlier, Sampling(max_tokens=1))
        requests = cluster.generate(
            family.prompts, GREEDY, preempt_each_once if "preempted" in features else lambda: None
        )
        assert_equal(requests, family.expected)
        cluster.assert_nothing_held()

    if "drafted" in features:
        family.assert_own_drafts(oracle)
    assert any((request.served.acceptance_length or 0) > 1 for request in requests) == ("drafted" in features)
    assert {request.served.route for request in requests} == {"remote" if remote else "local"}
    assert all(bool(request.served.transferred_bytes) == remote for request in requests)
    assert any(request.cached_tokens for request in requests) == ("hit" in features)
    assert sum(name == "decode-0" for name, _ in preempted) == (len(requests) if "preempted" in features else 0)


@for_each_kind_of_cache
def test_steps_padded_for_graphs_change_nothing(family, monkeypatch):
    """On a GPU, every other test takes this path too."""
    steps = ("prefill.step_tokens=50", "decode.step_tokens=256", "decode.max_running=6")
    with family.cluster("policy.max_local_prefill_tokens=20", *steps, "decode.cuda_graphs=false") as cluster:
        decode = cluster.workers["decode-0"]
        decode.scheduler.buckets.add_for_streams(6)
        for worker in cluster.workers.values():
            if not worker.scheduler.buckets.for_prompts:
                worker.scheduler.buckets.add_for_prompts(family.spec, 6, worker.scheduler.budget.step_tokens)
        oracle = family.oracle(decode, lambda text, position: (text + position) % 3)
        force_widths(decode, *decode.engine.draft_budget.widths)
        launches = record_calls(monkeypatch, decode.engine.runner, "launch")
        requests = []
        for prompt in family.prompts:  # each arrives beside the streams before it
            requests.append(cluster.submit(prompt, GREEDY))
            cluster.run_until(lambda: requests[-1].reply)
        cluster.run_until(lambda: all(request.finish_reason for request in requests))
        cluster.assert_nothing_held()
    assert_equal(requests, family.expected)
    family.assert_own_drafts(oracle)
    assert {request.served.route for request in requests} == {"local", "remote"}
    mixed = [plan for (plan,), _ in launches if plan.width and plan.prompts]
    assert any(decode.scheduler.buckets.choose(plan.needs, plan.width) for plan in mixed)


@for_each_kind_of_cache
@pytest.mark.parametrize(
    "pattern", [*(pytest.param(each, marks=pytest.mark.thorough) for each in ("none", "all")), "every prefix"]
)
def test_forced_acceptance_leaves_the_output_and_a_valid_prefix(family, pattern):
    drafts, count = family.loaded.drafts, len(family.prompts)
    accepted = {
        "none": lambda text, position: text * 0,
        "all": lambda text, position: text * 0 + drafts,
        "every prefix": lambda text, position: text % (drafts + 1),
    }[pattern]
    with family.cluster("prefill.workers=0") as cluster:
        oracle = family.oracle(cluster.workers["decode-0"], accepted)
        force_widths(cluster.workers["decode-0"], drafts)
        requests = cluster.generate(family.prompts, GREEDY)
        # Most replies end inside a round. What was published of them must be right all the same.
        follow_ups = [request.tokens + family.tokens(2, seed=0) for request in requests[-4:]]
        after = cluster.generate(follow_ups, Sampling(max_tokens=1, top_logprobs=4))
        cluster.assert_nothing_held()
    assert_equal(requests, family.expected)
    assert_equal(after, family.uninterrupted(follow_ups, 1))
    assert all(request.cached_tokens for request in after)
    family.assert_own_drafts(oracle)
    rounds = [-(-(REPLY - 1) // (1 + each)) for each in accepted(torch.arange(count), None).tolist()]
    assert [request._rounds for request in requests] == rounds


@for_one_family
@pytest.mark.parametrize("policy", ["always_local", "always_remote"])
def test_a_pool_too_small_for_everyone_preempts_and_evicts(family, policy):
    settings = [f"{role}.{key}" for role in ("prefill", "decode") for key in ("cache_tokens=224", "step_tokens=40")]
    with family.cluster(f"policy.type={policy}", *settings) as cluster:
        longer = Sampling(max_tokens=3 * family.spec.block_tokens + REPLY, top_logprobs=4)
        prompts = family.prompts[::3]
        assert_equal(cluster.generate(prompts, longer), family.uninterrupted(prompts, longer.max_tokens))
        assert cluster.workers["decode-0"].scheduler.preemptions
        cluster.assert_nothing_held()


@for_each_kind_of_cache
@pytest.mark.parametrize(("reply_length", "reply_kept"), FOLLOW_UPS)
def test_a_short_follow_up_stays_on_its_decode_worker(family, reply_length, reply_kept):
    block = family.spec.block_tokens
    firsts = [family.tokens(8 * block + extra, seed=1000 + extra) for extra in (-1, 0, 1, 2, block // 2)]
    with family.cluster("decode.workers=2", f"policy.max_local_prefill_tokens={2 * block + 8}") as cluster:
        before = cluster.generate(firsts, Sampling(max_tokens=reply_length))
        # A dropped reply also takes the prompt's last token with it, as `<think>` becomes `</think>`.
        histories = [each.tokens if reply_kept else first[:-1] for first, each in zip(firsts, before, strict=True)]
        follow_ups = [history + family.tokens(7, seed=5) for history in histories]
        after = cluster.generate(follow_ups, Sampling(max_tokens=4, top_logprobs=4))
        cluster.assert_nothing_held()
    assert_equal(after, family.uninterrupted(follow_ups, 4))
    assert len({request.served.decode_worker for request in before}) == 2
    for first, second in zip(before, after, strict=True):
        assert (first.served.route, second.served.route) == ("remote", "local")
        assert second.served.decode_worker == first.served.decode_worker
        assert second.served.transferred_bytes == 0


@for_one_family
def test_a_moved_request_may_leave_its_prefill_worker_one_token(family):
    """That step counts as decoding, for which a prefill worker has no graphs."""
    prompt = family.tokens(64, seed=64)
    with family.cluster("policy.type=always_remote", "decode.workers=2", "prefill.step_tokens=32") as cluster:
        request = cluster.submit(prompt, GREEDY)
        cluster.run_until(lambda: reply(request))
        cluster.lose(request.served.decode_worker)
        cluster.run_until(lambda: request.finish_reason)
    assert_equal([request], family.uninterrupted([prompt]))


@for_one_family
def test_seeded_sampling_is_the_same_by_every_route(family):
    sampling = Sampling(max_tokens=12, temperature=1.5, top_k=50, top_p=0.95, seed=7)
    prompts = family.prompts[-3:]
    with family.cluster("prefill.workers=0") as cluster:
        force_widths(cluster.workers["decode-0"], 0)
        alone = [reply(cluster.generate([prompt], sampling)[0]) for prompt in prompts]
        reseeded = cluster.generate(prompts, Sampling(max_tokens=12, temperature=1.5, seed=8))
    with family.cluster("policy.type=always_remote", "decode.workers=2") as cluster:
        requests = [cluster.submit(prompt, sampling) for prompt in prompts]
        cluster.run_until(lambda: len(reply(requests[0])) >= 4)
        cluster.lose(requests[0].served.decode_worker)
        cluster.run_until(lambda: all(request.finish_reason for request in requests))
        cluster.assert_nothing_held()
    assert [reply(request) for request in requests] == alone != [reply(request) for request in reseeded]
    assert requests[0].served.migrations == 1
