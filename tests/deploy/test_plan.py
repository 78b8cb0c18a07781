"""How `baton serve` shares one machine among ranks."""

import os

import pytest

from baton.cluster.plan import worker_configs
from baton.config.load import load_config
from baton.errors import ConfigError


def plan(gpus, *settings):
    return [config.worker(role) for role, config in worker_configs(load_config(overrides=settings), gpus)]


@pytest.mark.parametrize(
    ("gpus", "settings", "first_gpus", "shares"),
    [
        (8, ["prefill.tp=4", "decode.tp=2", "decode.workers=2"], [0, 4, 6], [0.9, 0.9, 0.9]),
        (4, ["prefill.tp=2", "decode.workers=3"], [0, 2, 3, 0], [0.45, 0.9, 0.9, 0.45]),
        (2, ["decode.tp=2"], [0, 1], [0.45, 0.45]),
        (1, ["decode.tp=2"], [0, 0], [0.3, 0.3]),
        (4, ["prefill.tp=2", "prefill.gpu=1", "decode.gpu=2", "decode.memory_fraction=0.1"], [1, 2], [0.45, 0.1]),
        (0, ["decode.tp=4"], [None, None], [0.05, 0.05]),
    ],
)
def test_gpus_and_their_memory_are_dealt_by_rank(gpus, settings, first_gpus, shares):
    workers = plan(gpus, *settings)
    assert [worker.gpu for worker in workers] == first_gpus
    assert [worker.memory_fraction for worker in workers] == pytest.approx(shares)


def test_cores_are_split_among_the_ranks(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    assert [worker.threads for worker in plan(0, "prefill.tp=4", "decode.tp=4", "decode.threads=3")] == [2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["decode.tp=2", "decode.nodes=2"], r"decode\.nodes is 2, .* one machine; .* Ray .* Helm"),
        (["prefill.gpu=2"], r"prefill\.gpu is 2, but the visible GPUs end at 1"),
    ],
)
def test_what_one_machine_lacks_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        plan(2, *settings)


def test_the_workers_host_caches_must_fit_together(monkeypatch):
    monkeypatch.setattr("baton.host_memory.free_host_bytes", lambda: 100e9)
    assert len(plan(2, "cache.host_gb=40")) == 2
    with pytest.raises(ConfigError, match=r"cache\.host_gb is 40 for each of 3 workers, .* has 100 GB"):
        plan(2, "cache.host_gb=40", "decode.workers=2")
