import json
import random

import pytest

from baton.engine.scheduler.buckets import Needs
from baton.engine.scheduler.plan import Outcome, Plan
from baton.engine.speculation.draft_budget import DraftBudget
from baton.sampling import Sample, Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.families import EXACT
from tests.support.in_process import reply, start_cluster
from tests.support.recording import record_calls


@pytest.fixture(scope="module")
def mini(reference_data):
    folder = reference_data / "golden" / "deepseek-v4.1-mini"
    prompts = [json.loads(line)["prompt_ids"] for line in (folder / "prompts.jsonl").read_text().splitlines()]
    reference = json.loads((folder / "expected.json").read_text())["dspark"]["exact"]
    settings = [f"model.name={folder}", *EXACT, "model.decoder_replay=false", "speculation.shorten=false"]
    settings += ["model.max_length=1024", "decode.max_running=16", "decode.cache_tokens=24000"]
    settings += ["policy.type=threshold", "policy.max_local_prefill_tokens=64"]
    return settings, prompts, reference


def pooled_length(requests):
    return 1 + sum(request._accepted for request in requests) / sum(request._rounds for request in requests)


@pytest.mark.thorough
def test_acceptance_length_at_16_requests_after_a_hand_off_and_after_a_prefix_hit(mini):
    settings, prompts, reference = mini
    with start_cluster(*settings) as cluster:
        for route in ("remote", "local"):
            requests = cluster.generate(prompts, Sampling(max_tokens=64))
            assert {(each.served.route, bool(each.cached_tokens)) for each in requests} == {(route, route == "local")}
            print(route, pooled_length(requests))
            assert pooled_length(requests) == pytest.approx(reference["acceptance_length"], rel=0.03)


def test_acceptance_length_alone(mini, thorough):
    settings, prompts, reference = mini
    count = len(prompts) if thorough else 1
    with start_cluster(*settings, "prefill.workers=0") as cluster:
        requests = [cluster.generate([prompt], Sampling(max_tokens=64))[0] for prompt in prompts[:count]]
    print("alone", pooled_length(requests))
    lengths = [request.served.acceptance_length for request in requests]
    assert lengths == pytest.approx(reference["per_prompt_length"][:count], rel=0.03)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return [f"model.name={write_dense(tmp_path_factory.mktemp('dense'), 'llama')}", *EXACT, "prefill.workers=0"]


def test_ngram_drafts_follow_a_loop_up_to_the_last_position(dense):
    """Two favoured tokens and a penalty make the model alternate between them."""
    prompt = random.Random(0).choices(range(10, 500), k=70)
    looping = Sampling(max_tokens=58, logit_bias=((5, 100.0), (6, 100.0)), frequency_penalty=2)
    seeded = Sampling(max_tokens=58, logit_bias=((5, 9.0), (6, 7.0)), temperature=1, top_p=0.9, seed=3)
    results = {}
    for method in ("none", "ngram"):
        with start_cluster(
            *dense, f"speculation.method={method}", "speculation.shorten=false", "model.max_length=128"
        ) as cluster:
            results[method] = [cluster.generate([prompt], sampling)[0] for sampling in (looping, seeded)]
            cluster.assert_nothing_held()
    assert [reply(each) for each in results["ngram"]] == [reply(each) for each in results["none"]]
    assert [each.served.acceptance_length for each in results["none"]] == [None, None]
    assert all(each.served.acceptance_length > 1.5 for each in results["ngram"])


def simulate(budget, batch, acceptance, seconds_of, steps=600):
    """Tokens a second."""
    chance, tokens, elapsed = random.Random(0), 0, 0
    for _ in range(steps):
        width = budget.width(batch)
        accepted = [next((n for n in range(width) if chance.random() > acceptance), width) for _ in range(batch)]
        plan = Plan([None] * batch, [], width, [], [], Needs(batch))
        budget.record(plan, Outcome([Sample([], [], width, count) for count in accepted], []), seconds_of(width))
        tokens, elapsed = tokens + batch + sum(accepted), elapsed + seconds_of(width)
    return tokens / elapsed


@pytest.mark.parametrize("batch", [1, 64])
def test_the_draft_budget_follows_acceptance_down_and_up_again(batch):
    def seconds_of(width):
        return 1 + 0.15 * bool(width) + 0.12 * width

    budget = DraftBudget(5, shorten=True)
    for acceptance in (0, 0.9, 0.4, 0):
        steps = 600 if batch > 1 else 6000
        best = max(batch * sum(acceptance**n for n in range(width + 1)) / seconds_of(width) for width in (0, 1, 3, 5))
        assert simulate(budget, batch, acceptance, seconds_of, steps) > 0.93 * best, acceptance
    assert {DraftBudget(5, shorten=False).width(batch) for _ in range(100)} == {5}
    assert DraftBudget(0, shorten=True).width(batch) == 0


def test_drafts_that_do_not_pay_in_a_quick_step_are_verified_beside_a_long_prompt():
    budget = DraftBudget(5, shorten=True)
    simulate(budget, 64, 0.3, lambda width: 1 + width)
    assert budget.width(64) == 0
    assert budget.width(64, prompt_s=1000) > 0


def test_streams_keep_their_drafts_in_steps_that_hold_a_prompt(mini, monkeypatch):
    settings, prompts, _ = mini
    with start_cluster(*settings, "prefill.workers=0", "decode.step_tokens=64") as cluster:
        (alone,) = cluster.generate(prompts[:1], Sampling(max_tokens=40))
        stream = cluster.submit(prompts[0], Sampling(max_tokens=40))
        cluster.run_until(lambda: reply(stream))
        launches = record_calls(monkeypatch, cluster.workers["decode-0"].engine.runner, "launch")
        long = cluster.submit(random.Random(0).choices(range(10, 500), k=400), Sampling(max_tokens=1))
        cluster.run_until(lambda: long.finish_reason and stream.finish_reason)
    with_prompt = [plan for (plan,), _ in launches if plan.prompts]
    assert len(with_prompt) >= 7 and all(plan.streams and plan.width == 5 for plan in with_prompt[:5])
    assert reply(stream) == reply(alone) and stream.served.acceptance_length == alone.served.acceptance_length > 1
