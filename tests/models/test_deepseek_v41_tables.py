"""Engram's tables on the device, in memory that processes share, and mapped from the checkpoint."""

import json
import logging
import os
import resource
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from baton.config.schema import ModelConfig
from baton.errors import ConfigError
from baton.models.base import ModelSource
from baton.models.deepseek_v41.layer import Layer
from baton.models.layers.lookup_table import LookupTable, choose_placement
from baton.models.layers.shared_memory import HUGE_PAGE_SETTING, shared_memory
from baton.models.loading.weights import Checkpoint, RandomWeights
from tests.support.direct import DirectRunner
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, TINY, feed, load_exact, tiny_model

CPU = torch.device("cpu")
# Holds shared bytes until it is killed. If it is the one to fill them, it does so with a line of its input.
HOLDER = """
import sys
from baton.models.layers.shared_memory import HUGE_PAGE_SETTING, shared_memory
def fill(memory):
    print("filling", flush=True)
    memory.write(input().encode())
print(shared_memory(sys.argv[1], 4, fill)[:].decode(), flush=True)
input()
"""
PINNING_WORKER = """
import sys
from baton.config.schema import ModelConfig
from baton.models.registry import load_model
model = load_model(ModelConfig(name=sys.argv[1], device="cpu", lookup_tables="pinned"))
print("loaded", flush=True)
input()
"""


@pytest.fixture
def start():
    processes = []

    def start(program, argument):
        command, pipe = [sys.executable, "-c", program, str(argument)], subprocess.PIPE
        processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1))
        return processes[-1]

    yield start
    for process in processes:
        kill(process)


def kill(process):
    process.kill()
    process.wait()


def shared_files(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "baton-shared" in line}


def page_faults():
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_minflt + usage.ru_majflt


def source_of(weights, device, placement):
    return ModelSource(Path(), {}, weights, ModelConfig(lookup_tables=placement), device, torch.float32)


def assert_golden_logits(model, device):
    logits = feed(DirectRunner(model, device), TEXT_CASES["len7"]["prompt_ids"], [6])
    torch.testing.assert_close(logits, GOLDEN["len7/exact/prompt_logits"], **EXACT_TOLERANCE)


@pytest.mark.parametrize("placement", ["pinned", "mapped"])
def test_placement_changes_neither_logits_nor_fingerprint(placement, device):
    loaded, default = load_exact(TINY, device, lookup_tables=placement), load_exact(TINY, device)
    assert_golden_logits(loaded.model, device)
    assert loaded.fingerprint == default.fingerprint
    assert (loaded.model.waits_for_device, default.model.waits_for_device) == (placement == "mapped", False)


def test_two_workers_hold_one_copy(start, tmp_path, device):
    folder = shutil.copytree(TINY, tmp_path / "tiny", copy_function=shutil.copyfile)
    worker, before = start(PINNING_WORKER, folder), shared_files(os.getpid())
    assert worker.stdout.readline() == "loaded\n"
    model = load_exact(folder, device, lookup_tables="pinned").model
    assert len(shared_files(worker.pid)) == 4  # two layers' values and scales
    assert shared_files(os.getpid()) - before == shared_files(worker.pid)
    kill(worker)
    assert_golden_logits(model, device)


def test_a_copy_lasts_as_long_as_any_holder_and_no_longer(start):
    key = uuid.uuid4().hex
    doomed = start(HOLDER, key)
    assert doomed.stdout.readline() == "filling\n"
    first = start(HOLDER, key)
    while not psutil.Process(first.pid).net_connections("unix"):
        assert first.poll() is None
    kill(doomed)  # halfway, while another waits for it
    first.stdin.write("abcd\n")
    assert [first.stdout.readline(), first.stdout.readline()] == ["filling\n", "abcd\n"]
    second = start(HOLDER, key)
    assert second.stdout.readline() == "abcd\n"
    kill(first)
    third = start(HOLDER, key)
    assert third.stdout.readline() == "abcd\n"
    kill(second)
    kill(third)
    assert shared_memory(key, 4, lambda memory: memory.write(b"anew"))[:] == b"anew"


@pytest.mark.skipif(not HUGE_PAGE_SETTING.exists(), reason="the kernel has no huge pages")
def test_huge_pages_are_asked_for_before_the_first_write(caplog):
    def fill(memory):
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        entry = Path("/proc/self/smaps").read_text().partition(f"\n{address:x}-")[2]
        flags.extend(entry.partition("VmFlags:")[2].splitlines()[0].split())

    flags = []
    with caplog.at_level(logging.INFO):
        shared_memory(uuid.uuid4().hex, 8 << 20, fill)
    assert "hg" in flags and "0% of a table of 0.00839 GB is in huge pages" in caplog.text


def test_pinned_tables_and_the_host_cache_must_fit_together():
    source, size = source_of(None, CPU, "pinned"), psutil.virtual_memory().total * 3 // 10
    assert choose_placement(source, size) == "pinned"
    with pytest.raises(ConfigError, match=r"beside cache\.host_gb"):
        choose_placement(replace(source, host_cache_bytes=3 * size), size)


def test_every_look_up_starts_before_the_first_layer(monkeypatch, device):
    order = []
    for owner, method in ((LookupTable, "__call__"), (Layer, "before_attention")):
        real = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda own, *rest, real=real: order.append(type(own)) or real(own, *rest))
    DirectRunner(tiny_model(device), device).step({0: [5, 6, 7]})
    assert order[:3] == [LookupTable, LookupTable, Layer]


def test_a_table_larger_than_memory_is_mapped_and_not_read(tmp_path, caplog):
    """The file is sparse: only its header and its last row take room on disk."""
    rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) // 256
    header = {
        "table.weight": {"dtype": "F8_E4M3", "shape": [rows, 256], "data_offsets": [0, rows * 256]},
        "table.scale": {"dtype": "F8_E8M0", "shape": [rows, 8], "data_offsets": [rows * 256, rows * 264]},
    }
    encoded, path = json.dumps(header).encode(), tmp_path / "model.safetensors"
    with path.open("wb") as file:
        data = file.write(len(encoded).to_bytes(8, "little") + encoded)
        for end, last_row in ((rows * 256, b"\x38" * 256), (rows * 264, b"\x80" * 8)):  # 1.0, scaled by 2
            file.seek(data + end - len(last_row))
            file.write(last_row)
    source = source_of(Checkpoint(tmp_path, CPU, lambda share: None), CPU, "auto")
    with caplog.at_level(logging.INFO):
        placement = choose_placement(source, rows * 264)
    assert "chose mapped" in caplog.text
    faults = page_faults()
    table = LookupTable(source, "table", rows, 256, placement)
    assert table(torch.tensor([[rows - 1, 5]]), torch.float32).tolist() == [[2.0] * 256 + [0.0] * 256]
    assert page_faults() - faults < 5000  # about one for each sampled row, in a file of millions of pages
    with pytest.raises(ConfigError, match=r"model\.lookup_tables: pinned needs"):
        choose_placement(source_of(None, CPU, "pinned"), rows * 264)
    path.unlink()


@pytest.mark.gpu
def test_a_captured_lookup_reads_pinned_rows(device):
    rows, tables = 1 << 20, {}
    for placement in ("device", "pinned"):
        before = torch.cuda.memory_allocated()
        tables[placement] = LookupTable(source_of(RandomWeights(device), device, placement), "t", rows, 256, placement)
        assert (torch.cuda.memory_allocated() > before) == (placement == "device")
    addresses = torch.randint(rows, (64, 24), device=device)
    tables["pinned"](addresses, torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gathered = tables["pinned"](addresses, torch.bfloat16)
    for _ in range(3):
        addresses.random_(rows)
        graph.replay()
        assert torch.equal(gathered, tables["device"](addresses, torch.bfloat16))
