"""Checkpoints of kinds that users of other servers have reported, against the outputs of transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from baton.config.schema import ModelConfig
from baton.models.registry import load_model
from tests.support.direct import DirectRunner

DATA = Path(__file__).parents[1] / "data"
CASES = [json.loads(line) for line in (DATA / "cases" / "checkpoints.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case, tmp_path, device):
    for layer in case["checkpoint"]:
        folder = DATA / layer.removeprefix("golden/") if layer.startswith("golden/") else DATA / "cases" / layer
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    settings = ModelConfig(name=str(tmp_path), dtype="float32", kv_cache="unrounded")
    runner = DirectRunner(load_model(settings).model, device, sequences=1, max_length=256)
    prompt, expect = case["prompt_ids"], case["expect"]
    logits = runner.step({0: prompt}).cpu()
    if "greedy_ids" in expect:
        for token in expect["greedy_ids"]:
            assert logits[-1].argmax() == token
            logits = runner.step({0: [token]})
    else:
        logprobs = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
        assert (logprobs - torch.tensor(expect["prompt_logprobs"])).abs().mean() <= expect["mean_error_at_most"]
