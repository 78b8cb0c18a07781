"""A worker's start-up checks, each with the fault that it is for."""

import threading
from concurrent.futures import Future
from unittest import mock

import pytest
import torch

from baton import host_memory
from baton.config.load import load_config
from baton.distributed.process_group import ONE_RANK, ProcessGroup
from baton.distributed.rendezvous import Rendezvous
from baton.errors import ConfigError
from baton.kv_transfer.agent import LinkError
from baton.kv_transfer.reader import Reader
from baton.worker import preflight, program
from tests.support.rank_pool import RankPool

CONFIG = load_config(overrides=["transfer.parcel_kib=4"])


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = RankPool(3, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()


def run(ranks, name):
    return preflight.checks(CONFIG, ranks, torch.device("cpu"))[name]()


def with_a_wrong_all_to_all(ranks):
    with mock.patch.object(ProcessGroup, "all_to_all", lambda group, x: x):
        return run(ranks, "collectives")


def with_a_hang(ranks):
    gave_up, real = threading.Event(), ProcessGroup.broadcast

    def hang(group, x):
        assert gave_up.wait(20)
        return real(group, x)

    with (
        mock.patch.multiple(preflight, _HANG_S=0.01, _give_up=gave_up.set),
        mock.patch.object(ProcessGroup, "broadcast", hang),
    ):
        return run(ranks, "collectives")


def with_no_link_from_rank_1_to_rank_0(ranks):
    real, broken = Reader.read, Future()
    broken.set_exception(LinkError("no route"))

    def read(reader, peer, *rest):
        return broken if (ranks.all.rank, peer) == (1, "0") else real(reader, peer, *rest)

    with mock.patch.object(Reader, "read", read):
        return run(ranks, "staging")


def test_a_worker_checks_its_machine_before_it_loads(monkeypatch):
    monkeypatch.delattr(program, "load_model")
    with pytest.raises(ConfigError, match=r"cache\.host_gb is 1e\+06"):
        program._load("decode", Rendezvous("worker", load_config(overrides=["cache.host_gb=1e6"])), print)


V2 = "memory.max", "anon 100\nfile 700\nshmem 600\n"
V1 = "memory.limit_in_bytes", "rss 1\ntotal_cache 700\ntotal_rss 100\ntotal_shmem 600\n"


@pytest.mark.parametrize(
    ("own", "limited", "files"),
    [
        ("0::/", ".", V2),
        ("0::/job/step", "job", V2),
        ("5:pids:/\n4:memory:/job/step\n0::/", "memory/job", V1),
        ("4:memory:/docker/ab12", "memory", V1),  # a container's own cgroup is mounted as the root
    ],
)
def test_free_memory_leaves_out_what_the_container_holds(own, limited, files, monkeypatch, tmp_path):
    for name, text in {"job/step/memory.max": "max\n", f"{limited}/{files[0]}": "1000\n", "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / limited / "memory.stat").write_text(files[1])
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert (host_memory.host_bytes(), host_memory.free_host_bytes()) == (1000, 300)


def test_staging_that_cannot_be_allocated_names_its_setting():
    config = load_config(overrides=[f"transfer.staging_parcels={1 << 30}"])
    with pytest.raises(ConfigError, match=r"for staging: lower transfer\.staging_parcels"):
        preflight.checks(config, ONE_RANK, torch.device("cpu"))["staging"]()


def test_two_ranks_try_the_collective_that_experts_use(pool):
    assert all("gave a wrong result" in str(each) for each in pool.run((2, 2, True), with_a_wrong_all_to_all))


def test_a_collective_that_hangs_sets_off_the_alarm(pool):
    assert all("2 ranks by gloo" in each for each in pool.run((2, 1), with_a_hang))


def test_every_rank_names_a_link_that_one_cannot_read(pool):
    for error in pool.run((3, 1), with_no_link_from_rank_1_to_rank_0):
        assert isinstance(error, ConfigError) and "rank 1 cannot read from rank 0 by NIXL: no route" in str(error)
