"""Released configs pass the start-up checks, and get an estimate and a layout, without their weights."""

import re

import pytest
from safetensors.torch import load_file
from typer.testing import CliRunner

from baton.cli.commands import app
from baton.config.schema import ModelConfig, SpeculationConfig
from baton.models import registry
from benchmarks.glm_slices import glm5_config, glm5_next_config
from benchmarks.slices import write_config
from tests.support.recording import record_calls
from tests.support.sharded_models import WRITERS

# The GB of weights, and the smallest layouts for 80 GB and for 141 GB
RELEASED = {
    "qwen3-30b-a3b": (61.06, 1, 1),
    "qwen3-30b-a3b-fp8": (31.17, 1, 1),
    "qwen3-235b-a22b": (470.2, 8, 4),
    "gpt-oss-20b": (13.76, 1, 1),
    "gpt-oss-120b": (65.25, 1, 1),
    "glm-5": (1508, 32, 16),
    "glm-5.2": (1507, 32, 16),
    "glm-5.2-nvfp4": (464.8, 8, 4),
}


def estimate(folder, *options):
    result = CliRunner().invoke(app, ["estimate", str(folder), *options], catch_exceptions=False)
    return result.output


def listed(folder, monkeypatch):
    estimates = record_calls(monkeypatch, registry, "WeightEstimate")
    registry.estimate_weights(ModelConfig(name=str(folder)), SpeculationConfig())
    return estimates[0][0][1]


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "glm-5", "glm-5-next"])
def test_a_config_implies_the_tensors_of_its_checkpoint(family, tmp_path, monkeypatch):
    # Its config does not list the matrices that are left unquantised, so they would count as FP8.
    options = {"quantised": False} if family == "glm-5-next" else {}
    stored = load_file(WRITERS[family](tmp_path, **options) / "model.safetensors")
    unread = r".*(visual\..+|\d\.embed_tokens\.weight|shared_head\.head\.weight)"
    expected = {name: tensor.shape for name, tensor in stored.items() if not re.fullmatch(unread, name)}
    assert {name: tensor.shape for name, tensor in listed(tmp_path, monkeypatch).items()} == expected


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("qwen3-235b-a22b", "glm-5.2") else pytest.mark.thorough)
        for name in RELEASED
    ],
)
def test_a_released_config_gets_an_estimate_and_a_layout(family, reference_data):
    folder, (size, *ranks) = reference_data / "models" / "data" / family, RELEASED[family]
    for memory, tp in zip(("80", "141"), ranks, strict=True):
        assert re.match(rf"Weights take {size} GB\. .* fits is tp={tp} ep={tp},", estimate(folder, "--gpu-gb", memory))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("config", "numbers"),
    [(glm5_config(78, 256), 751_226_191_872), (glm5_next_config(45, 288), 314_396_639_232)],
    ids=["GLM-5.2-FP8", "GLM-5.3-Flash"],
)
def test_the_whole_of_a_slice_has_as_many_fp8_numbers_as_the_releases_headers(config, numbers, tmp_path, monkeypatch):
    write_config(tmp_path, config)
    assert sum(each.size for each in listed(tmp_path, monkeypatch).values() if each.kind == "F8_E4M3") == numbers
