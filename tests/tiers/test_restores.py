"""What the tiers give back, with real workers. The pools' copy is always evicted first."""

import threading
import time

import pytest

from tests.support.tiered import packs, tokens

each_kind_of_cache = pytest.mark.thorough_except("llama", "qwen3.5-moe", "deepseek-v4.1-replay")
PROMPT = tokens(300)


def next_turn(request):
    return request.tokens + tokens(9, 1)


def restorable(spec, request):
    """All but the last block, the reply's last token and the replay tail."""
    return spec.anchor(len(request.tokens) - 1)


@each_kind_of_cache
def test_an_evicted_conversation_returns_from_host_memory_by_default(family):
    with family.cluster() as cluster:
        first = cluster.ask(PROMPT, 4)
        cluster.evict()
        second = cluster.ask(next_turn(first))
    assert second.predicted_cached == second.cached_tokens == second.served.restored_tokens
    assert second.served.restored_tokens >= restorable(family.spec, first) > 150
    family.assert_right(second)


@each_kind_of_cache
def test_another_cluster_restores_a_prompt_and_its_reply_from_the_folder(family, tmp_path):
    with family.cluster("prefill.workers=1", "policy.type=always_remote", disk=tmp_path) as cluster:
        first = cluster.ask(PROMPT, 20)
    with family.cluster("prefill.workers=1", "policy.max_local_prefill_tokens=200", disk=tmp_path) as cluster:
        cluster.run_until(lambda: cluster.router.members.index.has_stored_blocks)
        cluster.assert_nothing_held()
        second = cluster.ask(next_turn(first))
    assert second.served.route == "local"
    assert second.predicted_cached == second.served.restored_tokens >= restorable(family.spec, first)
    family.assert_right(second)


@pytest.mark.thorough_except("qwen3.5-moe")
def test_a_turn_that_rewrites_the_last_tokens_of_a_prompt_is_a_hit(family, tmp_path):
    prompt = PROMPT[: family.spec.replay_tail + 130]  # it ends just past a block boundary
    with family.cluster(disk=tmp_path) as cluster:
        cluster.ask(prompt, 1)
        cluster.evict()
        second = cluster.ask(prompt[:-5] + tokens(9, 1))
    assert second.served.restored_tokens >= family.spec.anchor(len(prompt) - 32) > 0
    family.assert_right(second)


@pytest.mark.thorough_except("qwen3.5-moe")
def test_windows_that_a_hand_off_did_not_bring_are_not_counted_as_dropped(family, tmp_path):
    with family.cluster("prefill.workers=1", "policy.type=always_remote", disk=tmp_path) as cluster:
        cluster.ask(PROMPT, 1)
        assert cluster.tier("disk").status().blocks and not cluster.failures("disk")


def test_host_memory_adds_to_pools_that_are_larger_than_it(dense):
    block_bytes = dense.spec.block_bytes(dense.spec.groups[0])
    with dense.cluster(f"cache.host_gb={40 * block_bytes / 1e9}") as cluster:  # the pool has 64 blocks
        prompts = [tokens(129, seed) for seed in range(10)]  # of 8 whole blocks each
        for prompt in prompts:
            cluster.ask(prompt, 1)
        again = cluster.ask(prompts[0])
        assert cluster.tier("host").status().used_bytes <= 40 * block_bytes
    assert again.served.restored_tokens == 128
    dense.assert_right(again)


def test_a_prompt_that_takes_the_whole_pool_at_once_loses_nothing_of_the_one_before(dense):
    block_bytes = dense.spec.block_bytes(dense.spec.groups[0])
    with dense.cluster("decode.cache_tokens=320", f"cache.host_gb={45 * block_bytes / 1e9}") as cluster:
        restored = [cluster.ask(tokens(300, seed), 1).served.restored_tokens for seed in (0, 1, 0, 1)]
    assert restored[:2] == [0, 0] and min(restored[2:]) >= 256  # the pool may still have the first blocks


def test_both_workers_restore_before_a_long_suffix_and_the_tokens_count_once(dense, tmp_path):
    with dense.cluster("prefill.workers=1", "policy.max_local_prefill_tokens=50", disk=tmp_path) as cluster:
        first = cluster.ask(PROMPT[:200], 10)
        cluster.run_until(lambda: cluster.tier("disk", "prefill-0").status().blocks == 13)
        cluster.evict()
        second = cluster.ask(first.tokens + tokens(100, 1))
        assert all(cluster.tier("disk", name).read_bytes for name in cluster.workers)
    assert (second.served.route, second.served.restored_tokens, second.served.uncached_tokens) == ("remote", 208, 102)
    dense.assert_right(second)


def test_a_request_goes_to_the_worker_whose_memory_has_its_prefix(dense):
    with dense.cluster("decode.workers=3") as cluster:
        first = cluster.ask(PROMPT)
        cluster.evict()
        second = cluster.ask(next_turn(first))
    assert (second.served.decode_worker, second.served.restored_tokens) == (first.served.decode_worker, 288)


def test_the_router_still_counts_a_folder_when_the_worker_that_reported_it_is_lost(dense, tmp_path):
    with dense.cluster("decode.workers=2", disk=tmp_path) as cluster:
        first = cluster.ask(PROMPT)
        cluster.run_until(lambda: all(cluster.tier("disk", name).status().blocks for name in cluster.workers))
        cluster.evict()
        (reporter,) = (name for name in cluster.workers if cluster.tier("disk", name)._is_reported)
        cluster.lose(reporter)
        assert not cluster.router.members.index.has_stored_blocks
        cluster.run_until(lambda: cluster.router.members.index.has_stored_blocks)
        assert cluster.ask(next_turn(first)).predicted_cached == 288


def test_choices_share_one_restore(dense):
    with dense.cluster() as cluster:
        cluster.ask(PROMPT)
        cluster.evict()
        cluster.finish(*(choices := [cluster.send(PROMPT) for _ in range(3)]))
        assert cluster.tier("host").read_bytes == 18 * dense.spec.block_bytes(dense.spec.groups[0])
    assert [each.cached_tokens for each in choices] == [288] * 3


def test_salts_stay_apart_and_files_are_private(dense, tmp_path):
    with dense.cluster(disk=tmp_path / "new") as cluster:
        cluster.ask(PROMPT, salt="ours")
        cluster.evict()
        restored = [cluster.ask(PROMPT, salt=salt).served.restored_tokens for salt in ("theirs", "", "ours")]
    assert restored == [0, 0, 288]
    assert packs(tmp_path) and not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_disk_that_is_slower_than_computing_is_passed_over(dense, tmp_path):
    with dense.cluster(disk=tmp_path, weighs_speed=True) as cluster:
        for length in (300, 200, 100):  # for a pace
            cluster.ask(PROMPT[:length], salt=str(length))
        cluster.run_until(lambda: cluster.workers["decode-0"].engine.step_times.pace)
        tier, load = cluster.tier("disk"), cluster.tier("disk")._load
        tier._load = lambda *arguments: (time.sleep(0.7), load(*arguments))
        cluster.evict()
        measured, later = cluster.ask(PROMPT, salt="300"), cluster.ask(PROMPT[:200], salt="200")
    assert (measured.served.restored_tokens, later.served.restored_tokens) == (288, 0)
    dense.assert_right(later)


def test_a_busy_worker_lends_a_prefix_to_the_one_that_takes_its_request(dense):
    with dense.cluster("decode.workers=2", "policy.pull=always") as cluster:
        first = cluster.ask(PROMPT)
        cluster.router.members.by_link[first.served.decode_worker.encode()].is_full = True
        second = cluster.ask(next_turn(first))
    assert second.served.decode_worker != first.served.decode_worker and second.served.pulled_bytes
    assert (second.served.uncached_tokens, second.cached_tokens, second.served.restored_tokens) == (24, 0, 0)
    dense.assert_right(second)


def test_a_restore_of_many_slow_reads_is_given_up_when_computing_would_have_ended(dense, tmp_path):
    with dense.cluster("transfer.parcel_kib=8", disk=tmp_path) as cluster:
        cluster.ask(PROMPT)
        cluster.evict()
        tier, load = cluster.tier("disk"), cluster.tier("disk")._load
        tier._load = lambda *arguments: (time.sleep(0.4), load(*arguments))
        cluster.workers["decode-0"].restores._compute_s = lambda start, match: 0.5
        request = cluster.ask(PROMPT)
        assert cluster.failures("disk")["too_slow"] and request.served.restored_tokens == 0
    dense.assert_right(request)


def test_a_draining_worker_waits_for_a_write_however_slow(dense, tmp_path):
    with dense.cluster(disk=tmp_path) as cluster:
        release, store, tiers = threading.Event(), cluster.tier("disk")._store, cluster.workers["decode-0"].tiers
        cluster.tier("disk")._store = lambda *arguments: (release.wait(), store(*arguments))
        cluster.ask(PROMPT)
        assert tiers.is_saving and not tiers.busy
        release.set()
        cluster.run_until(lambda: not tiers.is_saving)
    assert packs(tmp_path)
