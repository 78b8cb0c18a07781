"""Workers of several ranks give one rank's results. On a machine with one GPU, they share it over gloo."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.families import EXACT, V41_TINY
from tests.support.hybrid_checkpoints import write_hybrid
from tests.support.questions import WHOLE_DISTRIBUTION, ask_about, distributions
from tests.support.served import serve, token_ids
from tests.support.v41_tiny import GOLDEN, TEXT_CASES

SPREAD = ("tp=2", "ep=2", "attention_dp=true")
SPLIT = ("tp=2", "ep=2", "attention_cp=true")
FOUR = ("tp=4", "ep=4")
LAYOUTS = {
    "tp2 to tp1": ["prefill.tp=2"],
    "tp1 to tp2": ["decode.tp=2"],
    "ep to attention dp": ["prefill.tp=2", "prefill.ep=2", *(f"decode.{key}" for key in SPREAD)],
    "tp4 to tp2": ["prefill.tp=4", "prefill.ep=2", "decode.tp=2"],
    "cp to attention dp": [*(f"prefill.{key}" for key in SPLIT), *(f"decode.{key}" for key in SPREAD)],
    "tp2 to cp": ["prefill.tp=2", *(f"decode.{key}" for key in SPLIT)],
    "cp4 to attention dp4": [*(f"prefill.{key}" for key in SPLIT + FOUR), *(f"decode.{key}" for key in SPREAD + FOUR)],
}
# V4.1's tiny checkpoint cannot be split four ways by heads, and the hybrid cannot be split by tokens.
CASES_OF_FAMILIES = [("v4.1", name) for name in LAYOUTS if "tp4" not in name]
QUICK = ("tp1 to tp2", "ep to attention dp")  # one scatters a cache's heads, and the other gathers them
CASES_OF_FAMILIES += [
    pytest.param("hybrid", name, marks=[pytest.mark.thorough] * (name not in QUICK))
    for name in LAYOUTS
    if "cp" not in name
]
SETTINGS = [
    *EXACT,
    "model.max_length=512",
    "router.max_top_logprobs=512",
    "speculation.shorten=false",
    "policy.max_local_prefill_tokens=40",
    "policy.pull=always",
    "transfer.parcel_kib=256",
    *(f"{role}.{key}" for role in ("prefill", "decode") for key in ("step_tokens=100", "max_running=4")),
]
CASES = [TEXT_CASES[name] for name in ("len301", "len49", "len7", "len2")]
PROMPTS = [case["prompt_ids"] for case in CASES]
STEERED = {"temperature": 1.2, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.3}


@pytest.fixture(autouse=True)
def late_steps(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support" / "late_steps"), prepend=os.pathsep)


def exercise(served, sees_images):
    """One at a time, which leaves all but one attention-DP rank idle, and then together."""
    answers = {f"alone {n}": served.complete(prompt, **WHOLE_DISTRIBUTION) for n, prompt in enumerate(PROMPTS)}
    sent = [served.send(prompt, cache_salt=str(n), **WHOLE_DISTRIBUTION) for n, prompt in enumerate(PROMPTS)]
    sent.append(served.send(PROMPTS[0][:77], cache_salt="steered", **WHOLE_DISTRIBUTION, **STEERED))
    answers |= {f"together {n}": pending.result() for n, pending in enumerate(sent)}
    talk = PROMPTS[0]
    for turn, length in (("short turn", 20), ("long turn", 90)):  # the second pulls what the first computed
        talk = talk + PROMPTS[0][:length]
        answers[turn] = served.complete(talk, **WHOLE_DISTRIBUTION)
        talk += token_ids(answers[turn])
    if sees_images:
        answers["image"] = ask_about(served, "image_a.png")
    served.wait_until_idle()
    return answers


@pytest.fixture(scope="module")
def one_rank(family, tmp_path_factory):
    if family == "hybrid":
        model = write_hybrid(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe"), "model.block_tokens=16"
    else:
        model = V41_TINY, f"model.decoder_replay={family == 'v4.1 with replay'}"
    with serve(*model, *SETTINGS, "prefill.workers=0") as served:
        return model, exercise(served, family != "hybrid")


def assert_same(answers, expected):
    for name, answer in answers.items():
        assert token_ids(answer) == token_ids(expected[name]), name
        if name != "image":
            torch.testing.assert_close(distributions(answer), distributions(expected[name]), atol=1e-4, rtol=0)
        if not name.startswith("together"):  # where the rounds depend on who arrives when
            assert answer["baton"]["acceptance_length"] == expected[name]["baton"]["acceptance_length"] >= 1, name
    routes = [answers[name]["baton"]["route"] for name in ("alone 0", "alone 3", "short turn", "long turn")]
    assert routes == ["remote", "local", "local", "remote"]
    assert answers["long turn"]["baton"]["pulled_bytes"]


@pytest.mark.thorough_except("hybrid")  # tests/models compares V4.1's shards without a server
@pytest.mark.parametrize(("family", "layout"), CASES_OF_FAMILIES, scope="module")
def test_each_layout_gives_one_ranks_results(family, layout, one_rank):
    model, expected = one_rank
    with serve(*model, *SETTINGS, *LAYOUTS[layout]) as served:
        answers = exercise(served, family != "hybrid")
    assert_same(answers, expected)
    caches = {answer["baton"]["decode_worker"] for answer in answers.values()}
    assert len(caches) == served.config.decode.caches
    for n, case in enumerate(CASES if family == "v4.1" else ()):
        golden = GOLDEN[f"{case['name']}/exact/step_logits"].log_softmax(-1)
        for answer in (answers[f"alone {n}"], answers[f"together {n}"]):
            assert token_ids(answer) == case["variants"]["exact"]["greedy_ids"]
            torch.testing.assert_close(distributions(answer), golden, atol=1e-4, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["v4.1 with replay"], scope="module")
@pytest.mark.parametrize(("prefill", "decode"), [(SPREAD, ()), (SPLIT, SPREAD)], ids=["dp to one", "cp to dp"])
def test_ranks_keep_in_step_when_only_some_reach_the_decoder(family, prefill, decode, one_rank):
    model, expected = one_rank
    layouts = [*(f"prefill.{key}" for key in prefill), *(f"decode.{key}" for key in decode)]
    with serve(*model, *SETTINGS, *layouts) as served:
        answers = exercise(served, sees_images=True)
    assert_same(answers, expected)
    prefill_workers = {answer["baton"]["prefill_worker"] for answer in answers.values()} - {None}
    assert len(prefill_workers) == served.config.prefill.caches
