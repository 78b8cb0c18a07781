"""The kernels compile for every card that Baton names, and fit its shared memory. No card need be here."""

import json
import os
import subprocess
import sys

import pytest
import torch

from baton.errors import ConfigError
from baton.kernels import hardware
from baton.models import registry
from baton.models.loading.weights import Checkpoint
from tests.support.cross_compile import MODELS
from tests.support.v41_tiny import TINY, load_exact

EVERY_TILING = [1 << power for power in range(14)]


def assert_fits(model, capability, *arguments):
    command = [sys.executable, "-m", "tests.support.cross_compile", model, ".".join(map(str, capability))]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([*command, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert not run.returncode, run.stderr
    shared = json.loads(run.stdout)
    assert max(shared.values()) > 1 << 15  # the products were among them
    assert not {name: size for name, size in shared.items() if size > hardware.CARDS[capability].shared_bytes}


@pytest.mark.parametrize("capability", hardware.CARDS, ids=str)
def test_the_flagship_fits(capability):
    assert_fits("v4.1", capability, 1, 8192, "--quick")


def test_attention_over_an_fp8_cache_compiles_for_blackwell():
    assert_fits("llama-fp8-cache", (10, 0), 8192, "--quick")


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes an hour of CPU time, and no GPU's")
@pytest.mark.parametrize("capability", hardware.CARDS, ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_every_tiling_of_every_family_becomes_machine_code_that_fits(model, capability):
    assert_fits(model, capability, *EVERY_TILING)


def test_another_card_is_refused_before_the_checkpoint_is_opened(monkeypatch):
    monkeypatch.setattr(registry, "choose_device", lambda settings, gpu: torch.device("cuda", 0))
    monkeypatch.setattr(hardware, "capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.delattr(Checkpoint, "__init__")
    with pytest.raises(
        ConfigError, match=r"A100 has compute capability 8\.0, and the kernels are built for 8\.9 .*H200"
    ):
        load_exact(TINY, torch.device("cuda"))
