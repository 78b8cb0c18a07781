"""Whether a worker would use a machine's RDMA ports, on files laid out as the kernel's are."""

import shutil
import subprocess
import sys

import pytest

from baton.cli.doctor import doctor
from baton.cluster.machine import rdma_ports
from baton.config.load import load_config
from baton.config.schema import TransferConfig
from baton.errors import ConfigError
from baton.kv_transfer import rdma

PORT = "sys/class/infiniband/mlx5_0/ports/1"
READY = {
    f"{PORT}/state": "4: ACTIVE\n",
    f"{PORT}/link_layer": "Ethernet\n",
    f"{PORT}/gid_attrs/ndevs/0": "lo\n",
    "sys/class/infiniband/mlx5_0/device/infiniband_verbs/uverbs3/dev": "231:195\n",
    "sys/module/nvidia_peermem/version": "580\n",
    "dev/infiniband/uverbs3": "",
    "proc/self/status": "Name:\tbaton\nCapEff:\t0000000000004000\n",
}


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(changes=(), interfaces="all", allow_tcp=False, has_dma_buf=False, on_gpu=True):
        shutil.rmtree(tmp_path)
        for name, text in (READY | dict(changes)).items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
        settings = TransferConfig(interfaces=interfaces, allow_tcp=allow_tcp)
        return rdma.check_rdma(settings, 288 << 20, on_gpu=on_gpu, has_dma_buf=has_dma_buf)

    monkeypatch.setattr(rdma, "ROOT", tmp_path)
    monkeypatch.setattr(rdma.resource, "getrlimit", lambda kind: (8 << 20, 8 << 20))
    monkeypatch.delenv("UCX_TLS", raising=False)
    return check


def test_a_machine_that_is_ready_names_its_ports(check):
    assert check() == check(interfaces="eth0,mlx5_0:1") == "mlx5_0:1; GPU memory registers by nvidia_peermem"
    assert rdma_ports() == ["mlx5_0:1, Ethernet, ACTIVE, unknown rate"]
    assert check({"sys/module/nvidia_peermem/version": None}, has_dma_buf=True).endswith("by dma-buf")
    assert check({f"{PORT}/link_layer": "InfiniBand\n", f"{PORT}/gid_attrs/ndevs/0": None}).startswith("mlx5_0:1")


def test_named_ports_that_are_absent_or_down_are_reported_beside_one_that_works(check):
    down = {"sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n"}
    assert check(down, "mlx5_0:1,mlx5_1:1,mlx5_2:1").startswith("mlx5_0:1, but not mlx5_2:1 or mlx5_1:1;")
    assert check(down, "all").startswith("mlx5_0:1;")


def test_tcp_is_fine_without_an_active_or_named_port_and_on_one_machine(check):
    assert "by TCP" in check({f"{PORT}/state": "1: DOWN\n"}, "eth0")
    assert "by TCP" in check(dict.fromkeys(READY.keys() - {"proc/self/status"}), "all")
    assert "not needed" in check({"dev/infiniband/uverbs3": None}, "lo")


@pytest.mark.parametrize(
    ("changes", "interfaces", "cause"),
    [
        ({}, "eth0", "transfer.interfaces is eth0: set it to all, or name mlx5_0:1"),
        ({f"{PORT}/state": "2: INIT\n"}, "all", "mlx5_0:1 is INIT, and not ACTIVE"),
        ({f"{PORT}/state": "1: DOWN\n"}, "eth0,mlx5_0:1", "mlx5_0:1 is DOWN"),
        (dict.fromkeys(READY.keys() - {"proc/self/status"}), "eth0,mlx5_0:1", "names mlx5_0:1, which is not here"),
        ({"dev/infiniband/uverbs3": None}, "all", "mlx5_0:1 has no file in /dev/infiniband"),
        ({f"{PORT}/gid_attrs/ndevs/0": "elsewhere0\n"}, "all", "is RoCE, and its network device is not here"),
        ({"proc/self/status": "CapEff:\t0000000000000000\n"}, "all", "may lock only 8 MiB, of the 800"),
        ({"sys/module/nvidia_peermem/version": None}, "all", "no card can register GPU memory"),
    ],
)
def test_a_fall_back_to_tcp_is_refused_unless_allowed(changes, interfaces, cause, check):
    with pytest.raises(ConfigError, match=cause):
        check(changes, interfaces)
    assert cause in check(changes, interfaces, allow_tcp=True)


def test_a_worker_on_a_cpu_is_not_refused(check):
    assert check(interfaces="eth0", on_gpu=False).startswith("not used")


@pytest.mark.parametrize(
    ("setting", "device", "interfaces"),
    [
        ("model.device=auto", "eth0", "eth0,mlx5_0:1"),
        ("model.device=auto", "lo", "lo"),
        ("model.device=cpu", "eth0", "eth0"),
        ("transfer.allow_tcp=true", "eth0", "eth0"),
        ("transfer.interfaces=eth1", "eth0", "eth1"),
    ],
)
def test_across_nodes_the_default_takes_the_rdma_ports(setting, device, interfaces, check):
    check()
    assert rdma.for_other_nodes(load_config(overrides=[setting]), device).transfer.interfaces == interfaces


def test_across_nodes_the_default_is_refused_if_every_port_is_down(check):
    down = {f"{PORT}/state": "1: DOWN\n"}
    check(down, allow_tcp=True)
    with pytest.raises(ConfigError, match="mlx5_0:1 is DOWN"):
        check(down, rdma.for_other_nodes(load_config(), "eth0").transfer.interfaces)


def test_doctor_checks_the_interfaces_that_a_worker_on_ray_would_get(check, monkeypatch):
    check()
    tried = []
    monkeypatch.setattr("baton.cluster.trial.try_ranks", lambda config, count: tried.append(config) or [])
    monkeypatch.setattr("baton.cluster.machine.first_network_device", lambda: "eth0")
    doctor(settings=["ray.address=head:6379"])
    assert tried[0].transfer.interfaces == "eth0,mlx5_0:1"


@pytest.mark.parametrize(
    ("transports", "works"), [("rc_x,cuda", True), ("^tcp", True), ("tcp,cuda", False), ("^ib", False)]
)
def test_ucx_must_be_allowed_an_rdma_transport(transports, works, check, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transports)
    assert ("UCX_TLS" not in check(allow_tcp=True)) == works


@pytest.mark.gpu
def test_staging_has_cuda_ipc_under_expandable_segments(monkeypatch):
    script = """
import ctypes, torch
from baton.kv_transfer.cuda_driver import shareable_bytes
device, handle = torch.device("cuda", 0), ctypes.create_string_buffer(64)
for buffer in (torch.empty(1 << 26, dtype=torch.uint8, device=device), shareable_bytes(1 << 26, device)):
    assert buffer.fill_(1).sum() == 1 << 26
    print(ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(handle, ctypes.c_uint64(buffer.data_ptr())) == 0)
"""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
