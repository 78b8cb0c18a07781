"""One rank with emulated siblings, as the benchmark and `baton measure` run it."""

from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from baton.bench.simulation.costs import read_costs
from baton.cli.commands import app
from baton.config.load import load_config
from baton.distributed.emulated_group import EmulatedGroup
from baton.distributed.process_group import SPARE_BYTES
from baton.engine.one_rank import build_one_rank
from baton.engine.runner.warm_up import warm_up
from baton.engine.scheduler.sequence import Sequence
from baton.messages import Job
from baton.sampling import Sampling
from tests.support.families import EXACT, V41_TINY
from tests.support.hybrid_checkpoints import write_hybrid
from tests.support.recording import record_calls

SMALL = ["max_running=2", "step_tokens=256", "cache_tokens=1024", "cuda_graphs=false"]


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("tokens", [1, 16, 64, 1024])
def test_an_ordered_sum_moves_a_rings_bytes_unless_it_is_small(ranks, tokens):
    group, x = EmulatedGroup(0, ranks), torch.ones(tokens, 5120, dtype=torch.bfloat16)
    assert group.all_reduce(x).shape == x.shape
    extra = group.traffic.received_bytes - 2 * x.nbytes * (ranks - 1) // ranks
    assert (group.traffic.collectives, extra) == (2, 0) or (group.traffic.collectives == 1 and extra <= SPARE_BYTES)


@pytest.mark.parametrize(
    ("attention", "collectives"),
    [
        ("attention_cp=false", 2 + 1 + 2 * 12 + 1),  # at both ends, the embedding, each sublayer, the logits
        ("attention_cp=true", 2 + 3 * 12 + 3 + 3 + 1),  # rows and experts, history, the tail, the outputs
        ("attention_dp=true", 2 * 12),
    ],
)
def test_a_prompts_collectives_are_counted(attention, collectives):
    own = [f"decode.{each}" for each in (*SMALL, "tp=2", "ep=2", attention)]
    config = load_config(overrides=[f"model.name={V41_TINY}", *EXACT, "speculation.method=none", *own])
    loaded, engine, _ = build_one_rank(config, "decode")
    before = loaded.ranks.all.traffic.collectives
    sequence = Sequence(loaded.model.cache_spec, 0, Job(list(range(3, 53)), 50, Sampling(max_tokens=1)))
    engine.scheduler.add(sequence)
    while len(sequence.tokens) == 50:
        engine.advance()
    assert loaded.ranks.all.traffic.collectives - before == collectives


def test_attention_dp_warms_up_one_ranks_streams_beside_anothers_whole_prompt(monkeypatch):
    own = [f"decode.{each}" for each in (*SMALL, "step_tokens=4", "tp=2", "ep=2", "attention_dp=true")]
    config = load_config(overrides=[f"model.name={V41_TINY}", *EXACT, "speculation.method=none", *own])
    loaded, _, runner = build_one_rank(config, "decode")
    monkeypatch.setattr("baton.engine.runner.warm_up.torch", mock.MagicMock())
    batches = record_calls(monkeypatch, type(loaded.model), "forward")
    warm_up(runner, loaded, 2, 4, [0], lambda activity: None)
    assert max(len(batch.tokens) for (_, batch, _), _ in batches) == 2 + 4


@pytest.mark.parametrize(("role", "batches"), [("decode", {1, 2}), ("prefill", {1})])
def test_measuring_several_ranks_takes_one_device_and_adds_the_time_of_collectives(role, batches, tmp_path):
    model = write_hybrid(tmp_path, "qwen3_5_moe", num_hidden_layers=2, full_attention_interval=2)
    own = [f"--set={role}.{each}" for each in (*SMALL, "step_tokens=16", "tp=2", "ep=2", "attention_dp=true")]
    options = [f"--out={tmp_path / 'costs.json'}", f"--role={role}", "--context=16", "--collective-us=4000"]
    arguments = ["measure", str(model), *options, *own, "--set=speculation.method=none"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    costs = read_costs(tmp_path / "costs.json")
    assert (costs.ranks, costs.attention_dp) == (2, True) and "emulated" in costs.method
    assert {shape.decodes for shape, _ in costs.timings if not shape.tokens} == batches
    assert min(seconds for _, seconds in costs.timings) > 0.012  # four collectives, less any overlap with the host
