"""The folder by itself: its format, its bounds, and several writers."""

import errno
import json
import os
import random
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from baton.cache.spec import CacheSpec, Field, Group
from baton.config.schema import CacheConfig, ModelConfig
from baton.errors import ConfigError
from baton.kv_transfer.tiers import pack_file
from baton.kv_transfer.tiers.disk import DiskTier, open_folder
from baton.kv_transfer.tiers.namespace import namespace_of
from baton.kv_transfer.tiers.threads import start_threads
from baton.models.registry import load_model
from tests.support.families import V41_TINY
from tests.support.tiered import packs

SPEC = CacheSpec(2, (Group("history", "history", (Field("rows", (1000,), "uint8"),)),))  # two blocks fill a sector
TINY = CacheSpec(2, (Group("history", "history", (Field("rows", (2,), "uint8"),)),))
NAMESPACE = bytes(range(16))
# Users have files like this. Every release must read it.
VERSION_1 = bytes.fromhex(
    "4241544f4e2d4b56 01000000 02000000 0400000000000000 000102030405060708090a0b0c0d0e0f"
    + b"history".ljust(64, b"\0").hex()
    + "61" * 16
    + "62" * 16
    + "d0244318064ac30b 1259e1a27f2f7619 01020304 05060708"
)


class Clock:
    def __init__(self):
        self.now = time.time()


def open_tier(folder, spec=SPEC, namespace=NAMESPACE, clock=None, **settings):
    config, threads = CacheConfig(disk_path=str(folder), **settings), start_threads("test")
    threads = threads._replace(clock=lambda: clock.now) if clock else threads
    tier = DiskTier(open_folder(config), spec, namespace, config, threads)
    tier.open().result()
    return tier


def name_of(number):
    return number.to_bytes(16)


def put(tier, number):
    tier.write("history", [name_of(number)], np.full((1, 2000), number % 256, np.uint8), [True]).result()


def held(tier, numbers):
    tier._threads.keeper(tier._keep_up).result()
    return [number for number in numbers if next(tier.has("history", [name_of(number)]))]


def size(folder):
    return sum(path.stat().st_blocks * 512 for path in packs(folder))


def test_a_file_of_version_1_is_read_and_is_what_is_written(tmp_path):
    hashes, rows = [b"a" * 16, b"b" * 16], np.zeros((2, 4), np.uint8)
    (folder := tmp_path / "old" / "baton-kv-1" / "29000000").mkdir(parents=True)
    (folder / f"{NAMESPACE.hex()}-0123456789abcdef.kv").write_bytes(VERSION_1)
    open_tier(tmp_path / "old", TINY).read("history", hashes[::-1], rows).result()
    assert rows.tolist() == [[5, 6, 7, 8], [1, 2, 3, 4]]
    open_tier(tmp_path / "new", TINY).write("history", hashes, rows[::-1].copy(), [True, True]).result()
    assert packs(tmp_path / "new")[0].read_bytes() == VERSION_1


def test_a_model_keeps_its_namespace_from_release_to_release(tmp_path):
    """If this changes, every block that users have stored becomes a miss."""
    loaded = load_model(ModelConfig(name=str(V41_TINY), device="cpu"))
    for note in "absent", "whole", "damaged":
        for path in (tmp_path / "weights").glob("*") if note == "damaged" else ():
            path.write_text(f"{'0' * 32} {path.read_text().split()[1]}")
        assert namespace_of(loaded, tmp_path).hex() == "993d9b789a53200d3bca5e120b72e064"


def test_what_any_worker_has_used_outlasts_what_none_has(tmp_path):
    clock = Clock()
    writer, user = (open_tier(tmp_path, clock=clock, disk_gb=4 * 4096e-9) for _ in range(2))
    for number in range(4):
        clock.now += 100
        put(writer, number)
    clock.now += 100
    user.note_use("history", [name_of(0)])
    assert held(user, range(4)) == [0, 1, 2, 3]
    put(writer, 4)
    assert held(writer, range(5)) == held(user, range(5)) == [0, 2, 3, 4]


def test_files_end_when_unused_for_the_time_to_live_also_while_no_worker_runs(tmp_path):
    clock = Clock()
    tier = open_tier(tmp_path, clock=clock, disk_ttl_h=1)
    put(tier, 0)
    put(tier, 1)
    clock.now += 3000
    tier.note_use("history", [name_of(1)])
    assert held(tier, range(2)) == [0, 1]
    clock.now += 3000
    assert held(tier, range(2)) == [1] and len(packs(tmp_path)) == 1
    clock.now += 3000
    open_tier(tmp_path, clock=clock, disk_ttl_h=1)
    assert not any(path.is_dir() for path in (tmp_path / "baton-kv-1").iterdir())


def test_several_writers_and_models_keep_to_one_size_and_touch_nothing_else(tmp_path):
    limit = 40 * 4096
    tiers = [open_tier(tmp_path, namespace=bytes([n // 2] * 16), disk_gb=limit / 1e9) for n in range(4)]
    put(tiers[0], 0)
    (stray := packs(tmp_path)[0].with_name("notes.txt")).write_text("not Baton's")
    packs(tmp_path)[0].rename(leftover := packs(tmp_path)[0].with_suffix(".part"))  # as after a crash

    def fill(tier, seed):
        for number in random.Random(seed).sample(range(1, 10_000), 100):
            put(tier, number)

    writers = [threading.Thread(target=fill, args=(tier, seed)) for seed, tier in enumerate(tiers)]
    [each.start() for each in writers]
    [each.join() for each in writers]
    tiers[0]._listing_s = 0
    held(tiers[0], [])
    assert limit / 2 <= size(tmp_path) <= limit
    assert stray.exists() and not leftover.exists()


def test_a_disk_with_less_room_than_its_bound_keeps_the_newest_files(tmp_path, monkeypatch):
    def write_if_room(*arguments, write=pack_file.write):
        if len(packs(tmp_path)) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments)

    monkeypatch.setattr(pack_file, "write", write_if_room)
    clock = Clock()
    tiers = [open_tier(tmp_path, clock=clock) for _ in range(2)]
    for number in range(7):
        clock.now += 1 if number != 3 else 200  # so that no listing shows which old files the other has deleted
        put(tiers[number % 2], number)
        held(tiers[1 - number % 2], [])
    assert held(open_tier(tmp_path, clock=clock), range(7)) == [4, 5, 6]
    assert [tier.status().failures for tier in tiers] == [{"disk_full": 2}] * 2


def test_a_flush_leaves_other_models_files(tmp_path):
    ours, theirs = open_tier(tmp_path), open_tier(tmp_path, namespace=bytes(16))
    put(ours, 1)
    put(theirs, 2)
    ours.flush().result()
    assert (held(ours, [1, 2]), held(theirs, [1, 2])) == ([], [2])


@pytest.mark.parametrize("fault", ["a folder that cannot be listed", "a file that cannot be deleted"])
def test_one_bad_entry_stops_no_write_eviction_or_flush_of_the_others(tmp_path, fault):
    clock = Clock()
    put(open_tier(tmp_path, clock=clock), 0)
    clock.now += 600
    minute = tmp_path / "baton-kv-1" / str(int(clock.now) // 60 - 1)
    if "listed" in fault:
        minute.symlink_to(minute)  # modes would not stop root
    else:
        (stuck := minute / f"{NAMESPACE.hex()}-{'0' * 16}.part").mkdir(parents=True)
        os.utime(stuck, (0, 0))
    tier = open_tier(tmp_path, clock=clock, disk_gb=3 * 4096e-9)
    assert held(tier, [0]) == [0]
    for number in range(1, 5):
        clock.now += 1
        put(tier, number)
    assert held(tier, range(5)) == [2, 3, 4] and tier.status().failures["upkeep_failed"]
    with pytest.raises(OSError, match=minute.name):
        tier.flush().result()
    assert not packs(tmp_path)


def test_a_folder_that_was_emptied_in_its_own_minute_is_removed_later(tmp_path):
    tier = open_tier(tmp_path, clock=(clock := Clock()))
    put(tier, 0)
    tier.flush().result()
    clock.now += 600
    held(tier, [])
    assert not any(path.is_dir() for path in (tmp_path / "baton-kv-1").iterdir())


def test_a_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cache\.disk_path: cannot make .*file"):
        open_folder(CacheConfig(disk_path=str(tmp_path / "file")))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_folder(CacheConfig(disk_path="~/a b")) == Path(tmp_path, "a b", "baton-kv-1")
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(ConfigError, match="belongs to another user"):
        open_folder(CacheConfig(disk_path="~/a b"))


def test_the_namespace_follows_the_tokenizer_and_the_device_of_random_weights(tmp_path):
    loaded = load_model(ModelConfig(name=str(V41_TINY), device="cpu"))
    path = shutil.copytree(V41_TINY, tmp_path / "model") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    one, other = list(vocab)[-2:]
    vocab[one], vocab[other] = vocab[other], vocab[one]
    path.write_text(json.dumps(tokenizer))
    drawn = [replace(loaded, fingerprint=loaded.fingerprint | {"tensor random weights": on}) for on in ("cpu", "cuda")]
    assert len({namespace_of(each, tmp_path) for each in (loaded, replace(loaded, folder=path.parent), *drawn)}) == 4


def test_a_note_that_no_worker_has_used_for_months_is_deleted(tmp_path):
    (stale := tmp_path / "weights" / "stale").parent.mkdir()
    stale.touch()
    os.utime(stale, (0, 0))
    namespace_of(load_model(ModelConfig(name=str(V41_TINY), device="cpu")), tmp_path)
    assert not stale.exists() and any(stale.parent.iterdir())


def test_an_open_folder_is_closed_and_another_users_files_are_not_trusted(tmp_path, monkeypatch):
    (root := tmp_path / "baton-kv-1").mkdir()
    root.chmod(0o777)
    writer, reader = open_tier(tmp_path), open_tier(tmp_path)
    put(writer, 1)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    reader._listing_s = 0
    assert root.stat().st_mode & 0o777 == 0o700 and held(reader, [1]) == [] and reader.status().used_bytes
