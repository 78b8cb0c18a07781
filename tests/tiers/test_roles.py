"""Changes of role and drains, with real workers."""

import pytest

from baton import messages as m
from baton.errors import ConflictError, UnknownWorkerError
from tests.support.families import V41_TINY
from tests.support.tiered import Model, tokens

PROMPT = tokens(300)


def count_prompt_tokens(cluster):
    counts = []
    for worker in cluster.workers.values():
        worker.engine.on_step = lambda shape: counts.append(shape.tokens)
    return counts


def streaming(cluster):
    stream = cluster.send(PROMPT, 16)
    cluster.run_until(lambda: len(stream.reply) >= 1)
    return stream, stream.decode.id, count_prompt_tokens(cluster)


@pytest.mark.thorough_except("llama", "qwen3.5-moe", "deepseek-v4.1-replay")
@pytest.mark.parametrize("cause", ["drain", pytest.param("role", marks=pytest.mark.thorough_except("llama"))])
def test_a_stream_moves_with_its_blocks(family, cause):
    with family.cluster("decode.workers=2", "cache.host_gb=0", "policy.pull=never") as cluster:
        stream, leaving, computed = streaming(cluster)
        if cause == "drain":
            cluster.router.on_message(leaving.encode(), m.Draining())
        else:
            assert cluster.order(cluster.router.admin.set_role(leaving, "prefill")) == [leaving]
        known = len(stream.job.tokens)
        cluster.finish(stream)
    assert stream.served.migrations == 1 and stream.served.pulled_bytes
    assert sum(computed) <= known - family.spec.restart_limit(known, len(PROMPT)) < known / 2
    family.assert_right(stream)


def test_a_stream_moves_with_its_blocks_though_a_slow_disk_has_them_too(dense, tmp_path):
    with dense.cluster("decode.workers=2", disk=tmp_path) as cluster:
        cluster.ask(PROMPT, 1)
        cluster.run_until(lambda: all(cluster.tier("disk", name).status().blocks for name in cluster.workers))
        cluster.assert_nothing_held()
        stream, leaving, _ = streaming(cluster)
        for worker in cluster.workers.values():
            worker.tiers.source.find = lambda *arguments: None
        cluster.router.on_message(leaving.encode(), m.Draining())
        cluster.finish(stream)
    assert stream.served.migrations == 1 and stream.served.pulled_bytes


@pytest.mark.parametrize("mishap", ["lender lost", "damaged", "evicted"])
def test_a_stream_whose_blocks_do_not_arrive_is_computed(dense, mishap):
    with dense.cluster("decode.workers=2", "cache.host_gb=0") as cluster:
        stream, leaving, _ = streaming(cluster)

        def tamper(message):
            if isinstance(message, m.Lend) and mishap == "evicted":
                cluster.workers[leaving].cache.find = lambda hashes: {}
            if isinstance(message, m.Offer) and mishap == "damaged":
                cluster.workers[leaving].staging.buffer[message.offset] ^= 1
            return message

        cluster.tamper = tamper
        cluster.router.on_message(leaving.encode(), m.Draining())
        assert stream.loan
        if mishap == "lender lost":
            cluster.lose(leaving)
        cluster.finish(stream)
    assert (stream.served.migrations, stream.served.pulled_bytes) == (1, 0)
    dense.assert_right(stream)


def test_a_stream_stays_on_a_draining_worker_while_no_other_has_a_place(dense):
    with dense.cluster() as cluster:
        stream, leaving, _ = streaming(cluster)
        cluster.router.on_message(leaving.encode(), m.Draining())
        cluster.finish(stream)
    assert stream.served.migrations == 0


def test_a_worker_that_started_for_prefill_keeps_its_cache_and_decodes_with_drafts():
    model = Model(V41_TINY)
    with model.cluster("prefill.workers=1", "policy.type=always_remote", "speculation.shorten=false") as cluster:
        first, admin = cluster.ask(PROMPT, 1), cluster.router.admin
        cluster.order(admin.set_role("prefill-0", "decode"))
        cluster.order(admin.set_role("decode-0", "prefill"))
        second = cluster.ask(first.tokens + tokens(20, 1), 8)
    served = second.served
    assert (served.route, served.prefill_worker, served.decode_worker) == ("remote", "decode-0", "prefill-0")
    assert second.predicted_cached == second.cached_tokens > 250 and served.acceptance_length
    model.assert_right(second)


@pytest.mark.parametrize(
    ("settings", "worker", "role", "error", "reason"),
    [
        ([], "decode-0", "prefill", ConflictError, "it is the last decode worker"),
        (["decode.tp=2"], "prefill-0", "decode", ConflictError, "prefill.tp is 1 and decode.tp is 2"),
        ([], "nobody", "decode", UnknownWorkerError, "'nobody'"),
    ],
)
def test_a_change_that_cannot_work_is_refused_with_its_reason(dense, settings, worker, role, error, reason):
    with dense.cluster("prefill.workers=1", *settings) as cluster:
        with pytest.raises(error, match=reason):
            cluster.order(cluster.router.admin.set_role(worker, role))
        assert [each.role for each in cluster.router.workers()] == ["prefill", "decode"]


def test_a_stale_order_is_ignored(dense):
    with dense.cluster("prefill.workers=1") as cluster:
        for role in "decode", "prefill":
            cluster.workers["prefill-0"].handle(m.TakeRole(role, epoch=0))
        assert cluster.workers["prefill-0"].identity.role == "decode"


def test_when_two_routers_move_the_last_two_decode_workers_one_goes_back(dense):
    with dense.cluster("decode.workers=2") as cluster:
        stream, _, _ = streaming(cluster)
        for worker in cluster.workers.values():
            worker.handle(m.TakeRole("prefill", epoch=0))
        cluster.finish(stream)
        assert [each.role for each in cluster.router.workers()] == ["prefill", "decode"]
    dense.assert_right(stream)
