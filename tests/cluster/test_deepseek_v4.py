"""DeepSeek-V4's reference numbers, drafts included, through real processes by the remote route."""

import base64
import os
from pathlib import Path

import pytest
import torch

from tests.support.families import EXACT
from tests.support.served import serve, token_ids
from tests.support.v4_tiny import CASES, DATA, GOLDEN, VISION, write_mtp
from tests.support.v41_tiny import EXACT_TOLERANCE

RECORDER = Path(__file__).parents[1] / "support" / "draft_recorder"
SETTINGS = [
    *EXACT,
    *("model.device=cpu", "prefill.threads=1", "decode.threads=1", "router.max_top_logprobs=512"),
    *("policy.type=always_remote", "prefill.step_tokens=100", "speculation.shorten=false"),
]
GREEDY = {"max_tokens": 18, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def show_image(served, case):
    """Returns the completion, and each step's log-probabilities in descending order."""
    url = "data:image/png;base64," + base64.b64encode((DATA / case["images"][0]["file"]).read_bytes()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    request = {"messages": messages, "reasoning_effort": "none", "logprobs": True, "top_logprobs": 512}
    completion = served.call("/v1/chat/completions", GREEDY | request)
    steps = completion["choices"][0]["logprobs"]["content"]
    return completion, [[each["logprob"] for each in step["top_logprobs"]] for step in steps]


def continue_text(served, case):
    completion = served.complete(case["input_ids"], **GREEDY, logprobs=512, return_tokens_as_token_ids=True)
    steps = completion["choices"][0]["logprobs"]["top_logprobs"]
    return completion, [sorted(step.values(), reverse=True) for step in steps]


@pytest.mark.parametrize(("names", "depths"), [(["text_299", "strip_image"], 5), (["mtp_text_299", "mtp_text_3"], 4)])
def test_logits_and_drafts_match_the_goldens(names, depths, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(RECORDER), prepend=os.pathsep)
    monkeypatch.setenv("DRAFT_LOGITS", str(tmp_path))
    folder = VISION if CASES[names[0]]["model"] == "vision" else write_mtp(tmp_path / "mtp")
    with serve(folder, *SETTINGS, f"speculation.draft_tokens={depths}") as served:
        answers = [(show_image if CASES[name]["images"] else continue_text)(served, CASES[name]) for name in names]
        served.wait_until_idle()
    for name, (completion, logprobs) in zip(names, answers, strict=True):
        assert completion["baton"]["route"] == "remote"
        assert token_ids(completion)[:16] == CASES[name]["greedy"]
        expected = GOLDEN[f"{name}.greedy_logits"].log_softmax(1).sort(descending=True).values
        torch.testing.assert_close(torch.tensor(logprobs[:16]), expected, **EXACT_TOLERANCE)
        for step, golden in zip((0, 15), GOLDEN[f"{name}.draft_logits"], strict=True):
            anchor = len(CASES[name]["input_ids"]) + step
            drafts = torch.stack([torch.load(tmp_path / f"{anchor}-{depth}") for depth in range(depths)])
            torch.testing.assert_close(drafts, golden, **EXACT_TOLERANCE)
