"""`baton doctor`. test_ray.py runs it against a real cluster."""

import pytest
import torch

from baton.cli.doctor import doctor
from baton.errors import BatonError


def test_it_describes_this_machine_and_tries_the_ranks_of_the_settings(capsys):
    doctor(settings=["decode.tp=2", "transfer.parcel_kib=64"])
    printed = capsys.readouterr().out
    assert "collectives: 2 ranks by" in printed and "which the ranks can read from each other" in printed
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert ("GPUs\n  none" in printed) != torch.cuda.is_available()


def test_a_failed_check_is_a_failure(capsys):
    with pytest.raises(BatonError, match=r"^the check of host memory failed; the check of staging failed$"):
        doctor(settings=["transfer.interfaces=absent0", "transfer.allow_tcp=true", "cache.host_gb=1e6"])
    assert "staging: FAILED: transfer.interfaces: UCX did not start on 'absent0'" in capsys.readouterr().out


def test_a_broken_link_is_a_failure(monkeypatch, capsys):
    worker = {"state": "ready", "host": "here", "transport": "nixl/ucx"}
    workers = [worker | {"id": name, "role": "prefill"} for name in ("fast", "cut", "new")]
    workers.append(worker | {"id": "reader", "role": "decode", "links": {"fast": 2.5e9, "cut": 0}})
    monkeypatch.setattr("baton.cluster.trial.try_ranks", lambda config, count: [])
    monkeypatch.setattr("baton.cli.doctor.read_cluster", lambda url: {"workers": workers})
    with pytest.raises(BatonError, match="1 of 3 links"):
        doctor("http://127.0.0.1:1")
    links = [line.rpartition(", ")[2] for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert links == ["2.50 GB/s", "broken", "not measured yet"]
