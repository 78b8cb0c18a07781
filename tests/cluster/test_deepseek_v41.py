"""DeepSeek-V4.1's reference numbers, through real processes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.families import V41_TINY
from tests.support.served import serve, token_ids
from tests.support.v41_tiny import TEXT_CASES

CASES = list(TEXT_CASES.values())
GOLDEN = ["model.dtype=float32", "model.decoder_replay=false", "router.max_top_logprobs=512"]
WHOLE_DISTRIBUTION = {"max_tokens": 16, "logprobs": 512, "return_tokens_as_token_ids": True}


def distributions(completion):
    steps = completion["choices"][0]["logprobs"]["top_logprobs"]
    return torch.tensor([[step[f"token_id:{token}"] for token in range(512)] for step in steps])


@pytest.mark.parametrize("route", ["remote", "local"])
@pytest.mark.parametrize("variant", ["exact", "cache_rounded"])
def test_tiny_matches_its_goldens(variant, route):
    expected = load_file(V41_TINY / "expected.safetensors")
    settings = [f"policy.type=always_{route}", f"prefill.workers={int(route == 'remote')}", "prefill.step_tokens=100"]
    with serve(
        V41_TINY, *GOLDEN, *settings, f"model.kv_cache={'unrounded' if variant == 'exact' else 'native'}"
    ) as served:
        completions = served.complete_all([case["prompt_ids"] for case in CASES], **WHOLE_DISTRIBUTION)
        served.wait_until_idle()
    for case, completion in zip(CASES, completions, strict=True):
        name = case["name"]
        assert completion["baton"]["route"] == route
        if variant == "exact" or name not in ("len49", "len301"):  # tests/data/README.md gives the bounds
            assert token_ids(completion) == case["variants"][variant]["greedy_ids"], name
        if variant == "exact" or name in ("len2", "len7"):
            error = (distributions(completion) - expected[f"{name}/{variant}/step_logits"].log_softmax(-1)).abs().max()
            assert error <= (1e-4 if variant == "exact" else 2e-2), name


def test_mini_recalls_every_definition_by_the_remote_route(reference_data):
    """Each answer's digits come from decode steps that read transferred rows. On a GPU this runs in bfloat16."""
    folder = reference_data / "golden" / "deepseek-v4.1-mini"
    cases = [json.loads(line) for line in (folder / "recall.jsonl").read_text().splitlines()]
    with serve(folder, "policy.type=always_remote") as served:
        completions = served.complete_all([case["prompt_ids"] for case in cases], max_tokens=6)
        served.wait_until_idle()
    assert {completion["baton"]["route"] for completion in completions} == {"remote"}
    right = sum(
        token_ids(completion) == case["answer_ids"] for case, completion in zip(cases, completions, strict=True)
    )
    assert right == len(cases) == 200
