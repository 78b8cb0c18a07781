"""Ways in which other systems' tiers have served wrong KV. Each must end in the right reply."""

import errno
import os
import shutil
import threading

import pytest
from safetensors.torch import load_file, save_file

from baton.kv_transfer.tiers import pack_file
from tests.support.families import V41_TINY
from tests.support.tiered import Model, packs, tokens

PROMPT, OTHER = tokens(200), tokens(200, 1)
WHOLE = 192


@pytest.fixture
def stored(dense, tmp_path):
    """A cluster that has both prompts on disk, a file each, and neither in its pools."""
    with dense.cluster("transfer.timeout_s=2", disk=tmp_path) as cluster:
        cluster.ask(PROMPT)
        cluster.ask(OTHER)
        cluster.evict()
        yield cluster


def assert_missed(model, request):
    assert request.served.restored_tokens == request.cached_tokens == 0
    model.assert_right(request)


def test_a_failed_write_is_not_listed(dense, tmp_path, monkeypatch):
    def fill_up(path, header, rows, write=pack_file.write):
        write(path, header, rows[:1])
        raise OSError(errno.ENOSPC, "No space left on device")

    with dense.cluster(disk=tmp_path) as cluster:
        with monkeypatch.context() as patch:
            patch.setattr(pack_file, "write", fill_up)
            cluster.ask(PROMPT)
        assert cluster.failures("disk") == {"write_failed": 1} and not list(tmp_path.rglob("*.part"))
        cluster.evict()
        assert_missed(dense, again := cluster.ask(PROMPT))
        cluster.evict()
        assert (again.predicted_cached, cluster.ask(PROMPT).served.restored_tokens) == (0, WHOLE)


def put_anothers_blocks(own, other):
    size = len(own.read_bytes()) - 104 - 12 * 24
    own.write_bytes(own.read_bytes()[:-size] + other.read_bytes()[-size:])


def put_anothers_blocks_and_checksums(own, other):
    names = 104 + 12 * 16
    own.write_bytes(own.read_bytes()[:names] + other.read_bytes()[names:])


def flip_last_bit(own, other):
    own.write_bytes((data := own.read_bytes())[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "another's file": lambda own, other: shutil.copy(other, own),
    "another's blocks": put_anothers_blocks,
    "another's blocks and checksums": put_anothers_blocks_and_checksums,
    "a flipped bit": flip_last_bit,
    "zeroed": lambda own, other: own.write_bytes(bytes(own.stat().st_size)),
    "cut short": lambda own, other: os.truncate(own, own.stat().st_size - 4),
    "emptied": lambda own, other: os.truncate(own, 0),
    "a pipe": lambda own, other: (own.unlink(), os.mkfifo(own)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_counted_miss_and_is_written_again(dense, stored, tmp_path, damage):
    DAMAGE[damage](*packs(tmp_path))
    assert_missed(dense, stored.ask(PROMPT))
    assert sum(stored.failures("disk").values()) == 1
    stored.evict()
    again = stored.ask(PROMPT)
    assert again.served.restored_tokens == WHOLE
    dense.assert_right(again)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_was_damaged_between_two_starts_is_a_miss(dense, stored, tmp_path, damage):
    DAMAGE[damage](*packs(tmp_path))
    with dense.cluster(disk=tmp_path) as cluster:
        assert_missed(dense, cluster.ask(PROMPT))
        assert cluster.ask(OTHER).served.restored_tokens == WHOLE


def test_the_prefix_before_a_damaged_file_is_still_restored(dense, stored, tmp_path):
    stored.ask([*PROMPT, *OTHER, 3])
    stored.evict()
    flip_last_bit(max(tmp_path.rglob("*.kv"), key=lambda path: path.stat().st_size), None)
    request = stored.ask([*PROMPT, *OTHER, 3])
    assert request.served.restored_tokens == WHOLE
    dense.assert_right(request)


def test_the_folder_can_be_deleted_under_a_running_worker(dense, stored, tmp_path):
    shutil.rmtree(tmp_path / "baton-kv-1")
    assert_missed(dense, stored.ask(PROMPT))
    stored.evict()
    assert stored.ask(PROMPT).served.restored_tokens == WHOLE


def test_a_file_of_another_version_is_not_read(dense, stored, tmp_path):
    own, _ = packs(tmp_path)
    own.write_bytes(own.read_bytes()[:8] + b"\2" + own.read_bytes()[9:])
    with dense.cluster(disk=tmp_path) as cluster:
        assert_missed(dense, cluster.ask(PROMPT))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["model.kv_cache=native"], ["model.kv_cache=unrounded"]),
        (["model.dtype=float16"], ["model.dtype=bfloat16"]),  # the same number of bytes
        (["model.encoder_replay=true"], []),  # the same layout
    ],
    ids=["layout", "type", "approximate history"],
)
def test_blocks_of_another_format_never_match(before, after, tmp_path):
    for settings in before, after:
        model = Model(V41_TINY, *settings)
        with model.cluster(disk=tmp_path) as cluster:
            assert cluster.ask(PROMPT).served.restored_tokens == 0
    with model.cluster(disk=tmp_path) as cluster:
        assert cluster.ask(PROMPT).served.restored_tokens


def test_other_weights_under_the_same_name_never_match_however_little_differs(dense, tmp_path):
    folder, disk = shutil.copytree(dense.folder, tmp_path / "model"), tmp_path / "disk"
    with dense.cluster(disk=disk) as cluster:
        cluster.ask(PROMPT)
    with Model(folder, "model.block_tokens=16").cluster(disk=disk) as cluster:
        assert cluster.ask(PROMPT).served.restored_tokens == WHOLE  # a copy is the same model
    weights, status = load_file(path := folder / "model.safetensors"), path.stat()
    weights["model.layers.0.self_attn.v_proj.weight"][7, 7] += 1
    save_file(weights, tmp_path / "edited", {"format": "pt"})
    path.write_bytes((tmp_path / "edited").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited = Model(folder, "model.block_tokens=16")
    with edited.cluster(disk=disk) as cluster:
        assert_missed(edited, cluster.ask(PROMPT))


def test_a_flush_spares_nothing(dense, tmp_path):
    with dense.cluster("decode.workers=2", f"cache.disk_path={tmp_path}") as cluster:
        cluster.ask(PROMPT)
        assert packs(tmp_path) and cluster.tier("host").status().blocks
        assert cluster.order(cluster.router.admin.flush()) == ["decode-0", "decode-1"]
        assert not packs(tmp_path)
        assert_missed(dense, again := cluster.ask(PROMPT))
        assert again.predicted_cached == 0


def test_nothing_is_restored_while_a_slow_flush_is_under_way(dense, stored, monkeypatch):
    release, scan = threading.Event(), stored.tier("disk")._scan_all
    monkeypatch.setattr(stored.tier("disk"), "_scan_all", lambda: (release.wait(), scan()))
    stored.workers["decode-0"].tiers.flush(order=1)
    assert_missed(dense, stored.ask(PROMPT))
    release.set()


def test_a_stream_outlives_a_flush(dense):
    with dense.cluster() as cluster:
        stream = cluster.send(PROMPT, 60)
        cluster.run_until(lambda: len(stream.reply) > 5)
        cluster.order(cluster.router.admin.flush())
        cluster.finish(stream, cluster.send(OTHER))
    dense.assert_right(stream)


def test_packed_rows_that_were_damaged_in_host_memory_are_a_counted_miss():
    model = Model(V41_TINY, "model.kv_cache=native")
    with model.cluster() as cluster:
        cluster.ask(PROMPT)
        cluster.evict()
        for pack in cluster.tier("host")._packs.values():
            pack.content[0, 5] ^= 0x10
        assert_missed(model, cluster.ask(PROMPT))
        assert cluster.failures("host")["damaged"]


def test_a_failed_read_does_not_count_as_loaded(dense, stored, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(pack_file, "read_rows", fail)
    assert_missed(dense, stored.ask(PROMPT))
    assert stored.failures("disk") == {"read_failed": 1} and stored.tier("disk").read_bytes == 0


def test_a_hung_read_holds_up_nobody_and_its_late_bytes_go_nowhere(dense, stored, monkeypatch):
    release, read = threading.Event(), pack_file.read_rows
    monkeypatch.setattr(pack_file, "read_rows", lambda *arguments: (release.wait(), read(*arguments)))
    stuck, bystander = stored.send(PROMPT), stored.send(tokens(20, 5))
    stored.run_until(lambda: bystander.finish_reason)
    assert not stuck.admission
    stored.finish(stuck)
    assert_missed(dense, stuck)
    assert_missed(dense, stored.ask(OTHER))  # at once
    assert stored.failures("disk") == {"read_timed_out": 1}
    release.set()
    stored.evict()
    stored.run_until(lambda: not stored.workers["decode-0"].tiers.source._lanes[0].is_hung)
    again = stored.ask(OTHER)
    assert again.served.restored_tokens == WHOLE
    dense.assert_right(again)


def test_a_hung_write_holds_up_nobody(dense, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(pack_file, "write", lambda *arguments: release.wait())
    with dense.cluster(disk=tmp_path) as cluster:
        cluster.finish(*(requests := [cluster.send(tokens(200, seed)) for seed in range(8)]))
    release.set()
    dense.assert_right(requests[-1])


def test_host_memory_under_a_load_that_evicts_all_the_time(dense):
    prompts = [tokens(130 + 17 * seed, seed) for seed in range(10)]
    with dense.cluster("decode.cache_tokens=512", "transfer.parcel_kib=32", "transfer.staging_parcels=1") as cluster:
        rounds = []
        for _ in range(3):
            rounds.append([cluster.send(prompt, 6) for prompt in prompts])
            cluster.finish(*rounds[-1])
    first, _, last = rounds
    assert sum(each.served.restored_tokens for each in last) > sum(map(len, prompts)) / 2
    assert [each.reply for each in last] == [each.reply for each in first]
