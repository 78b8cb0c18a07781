"""The replay modes through the engine and a hand-off, against a plain whole-sequence implementation of each rule."""

import pytest
import torch
from msgspec.structs import replace

from baton.config.load import load_config
from baton.errors import ConfigError
from baton.sampling import Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.families import EXACT
from tests.support.in_process import reply, start_cluster
from tests.support.plain_v41 import PlainV41
from tests.support.v41_tiny import TEXT_CASES, TINY

WINDOW = BLOCK = 16
TEXT = TEXT_CASES["len301"]["prompt_ids"]
SCORED = Sampling(max_tokens=5, top_logprobs=4)
SETTINGS = [
    f"model.name={TINY}",
    *EXACT,
    "speculation.shorten=false",
    "prefill.step_tokens=37",
    "transfer.parcel_kib=32",
]


@pytest.fixture(scope="module")
def plain():
    return PlainV41(TINY)


def assert_follows(request, plain, *rule, **more):
    expected = plain.logits(request.tokens[:-1], *rule, **more)[-SCORED.max_tokens :].log_softmax(-1)
    assert reply(request) == expected.argmax(-1).tolist()
    assert (
        torch.tensor([each.top_values for each in request.unread.logprobs]) - expected.topk(4).values
    ).abs().max() <= 1e-4


def evict_windows(worker):
    for group in worker.cache.spec.groups:
        if group.retention == "window":
            pool = worker.cache.pools[group.name]
            for block in [pool.allocate() for _ in range(pool.available)]:
                pool.unpin(block)


def test_scoring_a_prompt_takes_every_layer_and_leaves_its_reply_as_it_was(plain):
    with start_cluster(*SETTINGS, "decode.step_tokens=37") as cluster:
        sampling = replace(SCORED, prompt_logprobs=0)
        requests = cluster.generate([TEXT[:length] for length in (WINDOW, WINDOW + 1, 90)], sampling)
        cluster.assert_nothing_held()
    for request in requests:
        length = request.job.prompt_length
        assert_follows(request, plain, length - WINDOW)
        expected = plain.logits(TEXT[: length - 1], 0).log_softmax(-1)[range(length - 1), TEXT[1:length]]
        assert [each.chosen for each in request.unread.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)
        assert request.cached_tokens == 0


def test_replay_on_generation_equals_decoder_replay_with_reuse_and_parcels(plain):
    with start_cluster(*SETTINGS, "model.replay_on_generation=true", "policy.type=always_remote") as cluster:
        offers = []
        cluster.tamper = lambda message: offers.append(message) or message
        lengths = (WINDOW, WINDOW + 1, 2 * WINDOW, 65, 96)
        cold = [cluster.submit(TEXT[:length], SCORED, salt=str(length)) for length in lengths]
        cluster.run_until(lambda: all(request.finish_reason for request in cold))
        longer, repeated = cluster.submit(TEXT[:131], SCORED, salt="96"), cluster.submit(TEXT[:96], SCORED, salt="96")
        cluster.run_until(lambda: longer.finish_reason and repeated.finish_reason)
        cluster.assert_nothing_held()
    for request in (*cold, longer, repeated):
        assert_follows(request, plain, request.job.prompt_length - WINDOW)
        assert request.served.acceptance_length
    assert [request.served.route for request in cold] == ["local", *["remote"] * 4]
    assert (longer.served.route, longer.cached_tokens) == ("remote", 96)
    assert (repeated.served.route, repeated.served.reason) == ("local", "nothing_to_transfer")
    assert any(getattr(offer, "part", 0) > 1 for offer in offers)
    assert not any(getattr(offer, "first_token", None) for offer in offers)


@pytest.mark.parametrize(
    ("rebuilder", "decoder_replay"),
    [
        ("decode", True),
        ("prefill", False),
        *(pytest.param(*each, marks=pytest.mark.thorough) for each in (("decode", False), ("prefill", True))),
    ],
)
def test_a_prefix_whose_windows_were_evicted_is_still_a_hit(plain, rebuilder, decoder_replay):
    settings = ["model.encoder_replay=true", f"model.decoder_replay={decoder_replay}", "decode.workers=2"]
    settings += ["policy.type=threshold", f"policy.max_local_prefill_tokens={40 if rebuilder == 'decode' else 8}"]
    settings += ["cache.host_gb=0"]
    with start_cluster(*SETTINGS, *settings) as cluster:
        (first,) = cluster.generate([TEXT[:70]], Sampling(max_tokens=1))
        for worker in cluster.workers.values():
            evict_windows(worker)
        cluster.tick()
        (second,) = cluster.generate([TEXT[:100]], SCORED)
        cluster.assert_nothing_held()
    assert second.served.decode_worker == first.served.decode_worker  # the router knew, or it would have taken turns
    assert second.cached_tokens == second.predicted_cached == 64
    assert second.served.route == ("local" if rebuilder == "decode" else "remote")
    assert_follows(second, plain, 100 - WINDOW if decoder_replay else 0, 64 - WINDOW, held=64)


def test_without_encoder_replay_it_is_a_miss(plain):
    with start_cluster(*SETTINGS, "prefill.workers=0", "cache.host_gb=0") as cluster:
        cluster.generate([TEXT[:70]], Sampling(max_tokens=1))
        evict_windows(cluster.workers["decode-0"])
        (second,) = cluster.generate([TEXT[:100]], SCORED)
    assert second.cached_tokens == 0
    assert_follows(second, plain, 100 - WINDOW)


def test_combinations_that_cannot_work_name_both_settings(tmp_path):
    with pytest.raises(ConfigError, match=r"model\.replay_on_generation.*model\.decoder_replay"):
        load_config(overrides=["model.replay_on_generation=true", "model.decoder_replay=false"])
    for key in ("encoder_replay", "replay_on_generation"):
        with pytest.raises(ConfigError, match=rf"model\.{key}.*model\.name"):
            start_cluster(f"model.name={write_dense(tmp_path, 'llama')}", f"model.{key}=true")
