"""`baton doctor`. test_ray.py runs it against a real cluster."""

import io
import json

import pytest
import torch

from baton.cli.doctor import doctor
from baton.cluster.machine import rdma_ports
from baton.errors import BatonError


def test_without_a_cluster_it_describes_this_machine(capsys):
    doctor()
    printed = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert ("GPUs\n  none" in printed) != torch.cuda.is_available()


def test_rdma_ports_are_read_as_the_kernel_lists_them(tmp_path):
    port = tmp_path / "mlx5_0" / "ports" / "1"
    port.mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "link_layer").write_text("InfiniBand\n")
    assert rdma_ports(tmp_path) == ["mlx5_0:1, InfiniBand, ACTIVE, unknown rate"]
    assert rdma_ports(tmp_path / "absent") == []


def test_a_broken_link_is_a_failure(monkeypatch, capsys):
    worker = {"state": "ready", "host": "here", "transport": "nixl/ucx"}
    workers = [worker | {"id": name, "role": "prefill"} for name in ("fast", "cut", "new")]
    workers.append(worker | {"id": "reader", "role": "decode", "links": {"fast": 2.5e9, "cut": 0}})
    monkeypatch.setattr("baton.cli.doctor.call", lambda url, path: io.StringIO(json.dumps({"workers": workers})))
    with pytest.raises(BatonError, match="1 of 3 links"):
        doctor("http://127.0.0.1:1")
    links = [line.rpartition(", ")[2] for line in capsys.readouterr().out.splitlines() if "->" in line]
    assert links == ["2.50 GB/s", "broken", "not measured yet"]
