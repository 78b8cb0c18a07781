"""Pulls and shared cold prefixes, with real workers and real NIXL."""

import random

import pytest
import torch
from msgspec.structs import replace

from baton import messages as m
from baton.config.load import load_config
from baton.config.schema import PolicyConfig
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.families import EXACT, V41_TINY
from tests.support.in_process import SMALL, InProcessCluster, reply

GREEDY = Sampling(max_tokens=2, top_logprobs=4)
ONE = Sampling(max_tokens=1)
PULLING = PolicyConfig(type="always_remote", pull="always")


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 500), k=count)


FIRST_TURN = tokens(90, 0)
FOLLOW_UP = FIRST_TURN + tokens(30, 1)
SIBLINGS = [FIRST_TURN + tokens(9, seed) for seed in (2, 3, 4)]


class Model:
    def __init__(self, folder):
        self.settings = [f"model.name={folder}", *EXACT, *SMALL, "speculation.method=none", "transfer.parcel_kib=16"]
        config = load_config(overrides=self.settings)
        self.loaded = load_model(config.model, config.speculation)
        with self.cluster("prefill.workers=0") as cluster:
            prompts = FOLLOW_UP, *SIBLINGS
            requests = [cluster.submit(prompt, GREEDY, salt=str(number)) for number, prompt in enumerate(prompts)]
            finish(cluster, *requests)
        self._alone = {tuple(request.generation.prompt): request for request in requests}

    def cluster(self, *settings):
        return InProcessCluster(self.loaded, load_config(overrides=[*self.settings, *settings]))

    def after_first_turn(self, *settings):
        """Only decode-0 has the first turn."""
        cluster = self.cluster("policy.type=always_local", *settings)
        cluster.generate([FIRST_TURN], ONE)
        cluster.router.set_policy(PULLING)
        return cluster

    def assert_right(self, request):
        alone = self._alone[tuple(request.generation.prompt)]
        assert reply(request) == reply(alone)
        served, expected = (torch.tensor([each.top_values for each in one.unread.logprobs]) for one in (request, alone))
        assert (served - expected).abs().max() <= 1e-4


@pytest.fixture(scope="module", params=["dense", "v4.1"])
def model(request, tmp_path_factory):
    return Model(V41_TINY if request.param == "v4.1" else write_dense(tmp_path_factory.mktemp("dense"), "llama"))


def finish(cluster, *requests):
    cluster.run_until(lambda: all("ended" in request.times for request in requests))
    cluster.assert_nothing_held()


def count_prompt_tokens(cluster):
    """A list that grows by the prompt tokens of each step, on any worker."""
    counts = []
    for worker in cluster.workers.values():
        worker.engine.on_step = lambda shape: counts.append(shape.tokens)
    return counts


def is_of_pull(message, request):
    return request.pull is not None and getattr(message, "transfer", 0) == request.pull.id


def test_a_follow_up_is_computed_from_what_the_decode_worker_had(model):
    with model.after_first_turn() as cluster:
        computed = count_prompt_tokens(cluster)
        request = cluster.submit(FOLLOW_UP, GREEDY)
        finish(cluster, request)
        assert request.served.route == "remote" and request.served.pulled_bytes > 16 * 1024
        assert sum(computed) == len(FOLLOW_UP) - request.admission.lendable < len(FOLLOW_UP) / 2
        model.assert_right(request)

        again = cluster.submit(SIBLINGS[0], GREEDY)  # what was pulled is now cached
        finish(cluster, again)
        assert again.served.pulled_bytes == 0
        model.assert_right(again)


@pytest.mark.parametrize("fault", ["corrupted", "short", "evicted", "revoked"])
def test_a_failed_pull_is_computed_instead(model, fault):
    with model.after_first_turn() as cluster:
        computed, prefill = count_prompt_tokens(cluster), cluster.workers["prefill-0"]
        request = cluster.submit(FOLLOW_UP, GREEDY)

        def tamper(message):
            match fault, message:
                case "evicted", m.Lend():
                    cluster.workers["decode-0"].cache.find = lambda *_: {}
                case "corrupted", m.Offer(part=1) if is_of_pull(message, request):
                    cluster.workers["decode-0"].staging.buffer[message.offset] ^= 1
                case "short", m.Offer(part=0) if is_of_pull(message, request):
                    return replace(message, last=True)
                case "revoked", m.Offer(part=1) if is_of_pull(message, request):
                    prefill.scheduler._evict_one()
            return message

        cluster.tamper = tamper
        finish(cluster, request)
    assert (request.served.route, request.served.pulled_bytes, sum(computed)) == ("remote", 0, len(FOLLOW_UP))
    model.assert_right(request)


@pytest.mark.parametrize("stage", [m.Lend, m.Offer, m.Acknowledge], ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("mishap", ["cancelled", "prefill-0", "decode-0"])
def test_a_pull_cut_off_at_any_stage_leaves_nothing_behind(model, stage, mishap):
    with model.after_first_turn(f"decode.workers={1 + (mishap == 'decode-0')}") as cluster:
        request, seen = cluster.submit(FOLLOW_UP, GREEDY), []

        def watch(message):
            if isinstance(message, stage) and is_of_pull(message, request):
                seen.append(message)
            return message

        cluster.tamper = watch
        cluster.run_until(lambda: seen)
        assert request.pull, "the pull should still be under way"
        if mishap == "cancelled":
            cluster.router.cancel(request)
            cluster.assert_nothing_held()
            request = cluster.submit(FOLLOW_UP, GREEDY)  # nothing half-received may have been cached
        else:
            cluster.lose(mishap)
        finish(cluster, request)
    assert request.served.migrations == (mishap == "decode-0")
    assert request.served.route == ("local" if mishap == "prefill-0" else "remote")
    model.assert_right(request)


def test_pulls_and_hand_offs_do_not_wait_for_each_others_staging(model):
    with model.after_first_turn("transfer.staging_parcels=2") as cluster:
        cold = cluster.submit(SIBLINGS[0], GREEDY, salt="another")
        warm = cluster.submit(FOLLOW_UP, GREEDY)
        finish(cluster, cold, warm)
    assert warm.served.pulled_bytes and cold.served.transferred_bytes
    model.assert_right(cold)
    model.assert_right(warm)


@pytest.mark.parametrize("route", ["local", "remote"])
def test_concurrent_prompts_compute_their_cold_prefix_once(model, route):
    with model.cluster(f"policy.type=always_{route}", f"prefill.workers={2 * (route == 'remote')}") as cluster:
        computed = count_prompt_tokens(cluster)
        requests = [cluster.submit(prompt, GREEDY) for prompt in SIBLINGS]
        finish(cluster, *requests)
    spec = model.loaded.model.cache_spec
    shared = min(spec.anchor(len(SIBLINGS[0])), len(FIRST_TURN) // spec.block_tokens * spec.block_tokens)
    assert sum(computed) == sum(map(len, SIBLINGS)) - 2 * shared
    for request in requests:
        model.assert_right(request)


def test_a_prefill_worker_reports_a_sent_prompt_before_its_next_step(model):
    settings = "prefill.step_tokens=64", "prefill.overlap=false", "transfer.parcel_kib=4096"
    with model.cluster("policy.type=always_remote", *settings) as cluster:
        sent, other = cluster.submit(FIRST_TURN, GREEDY), cluster.submit(tokens(400, 9), ONE)
        worker, reported = cluster.workers["prefill-0"], []
        cluster.run_until(lambda: "prefilled" in sent.times)
        assert not worker.scheduler.waiting and not worker.engine.busy and "prefilled" not in other.times
        last_block, launch = sent.hashes[sent.hashes.full_blocks - 1], worker.engine.runner.launch

        def note_and_launch(*step):
            streams = cluster.router.members.index._streams["prefill-0"].blocks.values()
            reported.append(any(last_block in blocks for blocks in streams))
            return launch(*step)

        worker.engine.runner.launch = note_and_launch
        finish(cluster, sent, other)
    assert reported[0]


@pytest.mark.parametrize("mishap", ["cancelled", "worker lost"])
def test_followers_outlive_the_prompt_that_they_wait_for(model, mishap):
    with model.cluster("policy.type=always_remote", "prefill.workers=2", "prefill.step_tokens=64") as cluster:
        leader, *followers = [cluster.submit(prompt, GREEDY) for prompt in SIBLINGS]
        cluster.run_until(lambda: leader.handoff and cluster.workers[leader.handoff.source.id].scheduler.running)
        assert len(cluster.workers["decode-0"].scheduler.waiting) == 2
        if mishap == "cancelled":
            cluster.router.cancel(leader)
        else:
            cluster.lose(leader.handoff.source.id)
        finish(cluster, leader, *followers)
    for request in followers:
        assert request.served.route == "remote"
        model.assert_right(request)


def test_adaptive_runs_on_what_real_workers_measure(model):
    with model.cluster("policy.type=adaptive", "policy.first_token_ms=1e6", "policy.gap_ms=1e6") as cluster:
        warming = [cluster.generate([tokens(length, length)], GREEDY)[0] for length in (9, 40, 20)]
        request = cluster.submit(FOLLOW_UP, GREEDY)
        finish(cluster, request)
    assert [each.served.reason for each in (*warming, request)] == ["unmeasured"] * 3 + ["short_suffix"]
    assert request.served.estimated_remote_s >= request.served.estimated_local_s > 0
    model.assert_right(request)


def test_a_prompt_is_cut_into_short_chunks_only_beside_another_request(model):
    """Without graphs, to whose sizes a chunk would be rounded down."""
    with model.cluster("policy.type=always_local", "decode.cuda_graphs=false") as cluster:
        cluster.tamper = lambda message: replace(message, chunk_tokens=50) if type(message) is m.Generate else message
        computed = count_prompt_tokens(cluster)
        finish(cluster, cluster.submit(FOLLOW_UP, ONE, salt="alone"))
        stream, request = cluster.submit([5], Sampling(max_tokens=5)), cluster.submit(FOLLOW_UP, GREEDY)
        finish(cluster, stream, request)
    assert [count for count in computed if count] == [120, 50, 50, 21]
    model.assert_right(request)


def test_workers_exchange_roles_and_keep_their_caches_and_requests(model):
    with model.cluster("policy.type=always_remote") as cluster:
        moved = cluster.submit(SIBLINGS[0], GREEDY)
        cluster.run_until(lambda: moved.reply)
        cluster.workers["prefill-0"].take_role("decode")
        cluster.workers["decode-0"].take_role("prefill")
        finish(cluster, moved)
        finish(cluster, request := cluster.submit(FOLLOW_UP, GREEDY))
    assert (moved.served.migrations, request.served.prefill_worker) == (1, "decode-0")
    assert request.cached_tokens
    model.assert_right(moved)
    model.assert_right(request)


def test_an_order_that_arrives_after_two_changes_of_role_leaves_nothing_behind(model):
    with model.cluster("policy.type=always_remote") as cluster:
        request = cluster.submit(SIBLINGS[0], GREEDY)
        for role in ("prefill", "decode"):
            cluster.workers["decode-0"].take_role(role)
        finish(cluster, request)
    model.assert_right(request)
