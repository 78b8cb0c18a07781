"""Layouts that a model cannot take, or that do not fit, are refused before any weight is read."""

import logging
import re

import pytest
import torch
from safetensors.torch import load_file

from baton.config.schema import ModelConfig
from baton.distributed.process_group import ProcessGroup, Ranks
from baton.errors import ConfigError
from baton.models import registry
from baton.models.loading.weights import Checkpoint
from tests.support.sharded_models import WRITERS, load

CPU = torch.device("cpu")


@pytest.fixture
def no_reads(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda *arguments, **options: pytest.fail("a weight was read"))


@pytest.mark.parametrize(
    ("name", "layout", "problem", "advice"),
    [
        ("qwen3", (4, 1, False), "tp=4 ep=1: tp must divide num_attention_heads, which is 6", "a tp of 1, 2, 6"),
        ("qwen3", (3, 1, False), "tp must divide or be a multiple of num_key_value_heads", "a tp of 1, 2, 6"),
        ("qwen3", (2, 2, False), "ep and attention_dp need routed experts", "would work: tp=2 ep=1"),
        ("qwen3.5", (1, 1, True), "attention_dp=true: ep and attention_dp need", "would work: tp=1 ep=1"),
        (
            "qwen3.5-moe",
            (6, 6, True),
            "ep must not exceed num_experts, which is 5",
            "work: tp=6 ep=3 attention_dp=true",
        ),
        ("v3", (4, 1, True), "256, cannot be cut into 4 parts in units of 128", "work: tp=4 ep=4 attention_dp=true"),
        ("v4-mtp", (4, 2, False), "tp must divide o_groups, which is 2", "work: tp=4 ep=2 attention_dp=true"),
        ("v4-mtp", (2, 2, False, True), "it cannot split a step's tokens", "work: tp=2 ep=2"),
        ("v4.1", (8, 8, True), "ep must not exceed dspark_n_routed_experts", "work: tp=8 ep=4 attention_dp=true"),
    ],
)
def test_a_refusal_names_the_cause_and_what_would_work(name, layout, problem, advice, tmp_path, no_reads):
    tp, *rest = layout
    with pytest.raises(ConfigError, match=f"{re.escape(problem)}.*{re.escape(advice)}($|;)"):
        load(Ranks(ProcessGroup(0, tp), *rest), WRITERS[name](tmp_path), CPU)


@pytest.mark.parametrize(("name", "tp", "advice"), [("qwen3.5", 4, "a tp of 1, 2"), ("glm-5-next", 2, "a tp of 1")])
def test_an_odd_share_of_sixteen_bit_gates_is_refused(name, tp, advice, tmp_path, no_reads):
    settings = ModelConfig(name=str(WRITERS[name](tmp_path)), dtype="bfloat16", device="cpu")
    with pytest.raises(ConfigError, match=rf"an even share of linear_num_\w*heads.*{advice}($|, and)"):
        registry.load_model(settings, ranks=Ranks(ProcessGroup(0, tp)))


def test_weights_that_fit_no_layout_are_refused(tmp_path, monkeypatch, no_reads):
    monkeypatch.setattr(registry, "room_for_weights", lambda device, fraction: 1000)
    with pytest.raises(ConfigError, match=r"does not fit: with tp=1 ep=1, weights take .* No layout"):
        load(Ranks(), WRITERS["qwen3"](tmp_path), CPU)


def test_the_fraction_limits_weights_only_on_a_gpu(tmp_path, device, caplog):
    folder = WRITERS["qwen3"](tmp_path)
    size = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    with caplog.at_level(logging.INFO):
        if device.type == "cuda":
            with pytest.raises(ConfigError, match="does not fit"):
                load(Ranks(), folder, device, memory_fraction=1e-9)
        else:
            load(Ranks(), folder, device, memory_fraction=1e-9)
    assert f"weights take {size / 1e9:.4g} GB on a rank" in caplog.text
