"""A setting takes effect, or the user is told why not."""

import re

import pytest
import torch
import triton

from baton.config.load import load_config
from baton.config.schema import ModelConfig
from baton.distributed import device as devices
from baton.errors import ConfigError
from baton.kernels import hardware
from baton.models.loading.weights import Checkpoint
from baton.models.registry import load_model
from tests.support.families import FAMILIES


def load(family, folder, *settings):
    config = load_config(overrides=[f"model.name={FAMILIES[family][0](folder)}", "model.device=cpu", *settings])
    return load_model(config.model, config.speculation)


@pytest.mark.parametrize(
    ("family", "settings", "ignored"),
    [
        ("llama", "model.attention_rows=fp4 model.index_rows=fp4 model.state_dtype=bfloat16", 3),
        ("llama", "model.attention_rows=fp8 model.kv_cache=unrounded", 1),
        ("llama", "speculation.draft_tokens=2 speculation.shorten=false model.lookup_tables=mapped", 3),
        ("llama", "speculation.draft_tokens=2 speculation.method=ngram model.kv_cache=unrounded", 0),
        ("llama", "speculation.draft_tokens=2 speculation.method=none", 1),
        ("qwen3.5-moe", "model.index_rows=fp8 model.attention_rows=fp8 model.state_dtype=bfloat16", 1),
        ("deepseek-v3.2", "model.state_dtype=float16 model.attention_rows=bf16 model.index_rows=fp4", 1),
        ("deepseek-v4-mtp", "model.attention_rows=bf16 model.index_rows=fp8 model.kv_cache=unrounded", 2),
        ("deepseek-v4.1", "model.attention_rows=bf16 model.lookup_tables=mapped model.encoder_replay=true", 1),
    ],
)
def test_exactly_the_settings_without_effect_draw_a_warning(family, settings, ignored, tmp_path, caplog):
    """The first `ignored` of the settings have none."""
    load(family, tmp_path, *settings.split())
    assert sorted(re.findall(r"(\S+) has no effect: ", caplog.text)) == sorted(settings.split()[:ignored])


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", "model.encoder_replay=true", "has no bounded replay"),
        ("deepseek-v4-mtp", "model.replay_on_generation=true", "has no bounded replay"),
        ("deepseek-v4.1", "model.replay_on_generation=true model.decoder_replay=false", "needs model.decoder_replay"),
        ("deepseek-v3.2", "model.attention_rows=fp4", "supports bf16 and fp8"),
    ],
)
def test_a_setting_that_cannot_be_ignored_is_refused_before_weights_load(
    family, settings, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments, **options: pytest.fail("a weight was read"))
    with pytest.raises(ConfigError, match=message):
        load(family, tmp_path, *settings.split())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that stands for the PCI bus and /dev of a machine on which CUDA does not work."""

    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    return tmp_path


def add_pci_device(machine, vendor, kind):
    folder = machine / "pci" / f"{vendor}-{kind}"
    folder.mkdir(parents=True)
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "class").write_text(f"{kind}\n")


@pytest.mark.parametrize(("cuda", "reason"), [("13.0", "driver on your system is too old"), (None, "without CUDA")])
@pytest.mark.parametrize("evidence", ["bus", "device file"])
def test_auto_says_why_it_passes_over_a_gpu(evidence, cuda, reason, machine, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    add_pci_device(machine, "0x1234", "0x030000")
    add_pci_device(machine, "0x10de", "0x040300")
    assert devices.choose_device(ModelConfig(), 0).type == "cpu"
    assert not caplog.text

    if evidence == "bus":
        add_pci_device(machine, "0x10de", "0x030200")
    else:
        (machine / "nvidia0").touch()
    assert devices.choose_device(ModelConfig(), 0).type == "cpu"
    assert re.search(f"runs on the CPU although this machine has an NVIDIA GPU: .*{reason}", caplog.text)
    with pytest.raises(ConfigError, match=reason):
        devices.choose_device(ModelConfig(device="cuda"), 0)


@pytest.mark.parametrize(("version", "warns"), [("3.6.0", False), ("3.7.1", True)])
def test_the_log_says_when_triton_turns_the_hopper_kernels_off(version, warns, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "is_hopper", lambda device: True)
    monkeypatch.setattr(hardware, "runs_gluon", hardware.runs_gluon.__wrapped__)
    monkeypatch.setattr(triton, "__version__", version)
    load("llama", tmp_path)
    assert ("the Hopper kernels are off" in caplog.text) == warns
