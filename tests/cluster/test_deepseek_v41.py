"""DeepSeek-V4.1's reference numbers, through real processes."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from baton.sampling import Sampling
from tests.support.families import EXACT, V41_TINY
from tests.support.in_process import reply, start_cluster
from tests.support.nvfp4 import convert_to_nvfp4
from tests.support.questions import WHOLE_DISTRIBUTION, ask_about, distributions
from tests.support.served import serve, token_ids
from tests.support.v41_tiny import TEXT_CASES

CASES = list(TEXT_CASES.values())
GOLDEN = ["model.dtype=float32", "model.decoder_replay=false", "router.max_top_logprobs=512"]
VARIANTS = [
    ("exact", "remote"),
    pytest.param("exact", "local", marks=pytest.mark.thorough),
    ("cache_rounded", "remote"),
]


@pytest.mark.parametrize(("variant", "route"), VARIANTS)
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


def test_windows_drafts_images_and_every_option_together(tmp_path):
    """Lengths just off the window's and the blocks' edges, against one aggregated worker."""
    prompts = [TEXT_CASES["len301"]["prompt_ids"][:length] for length in (47, 48, 49, 66, 301)]
    settings = [*EXACT, "speculation.shorten=false", "policy.type=threshold", "policy.max_local_prefill_tokens=24"]
    with start_cluster(f"model.name={V41_TINY}", *settings, "prefill.workers=0") as cluster:
        alone = [cluster.submit(prompt, Sampling(max_tokens=12), salt=str(len(prompt))) for prompt in prompts]
        cluster.run_until(lambda: all(request.finish_reason for request in alone))
    convert_to_nvfp4(nvfp4 := shutil.copytree(V41_TINY, tmp_path / "nvfp4", copy_function=shutil.copyfile))
    options = ["model.replay_on_generation=true", "model.encoder_replay=true", "model.lookup_tables=mapped"]
    answers = []
    for folder, more in ((V41_TINY, []), (nvfp4, options)):
        with serve(folder, *settings, *more) as served:
            for route in ("remote", "local"):
                requests = [served.send(prompt, max_tokens=12, cache_salt=str(len(prompt))) for prompt in prompts]
                for expected, completion in zip(alone, [pending.result() for pending in requests], strict=True):
                    assert (completion["baton"]["route"], token_ids(completion)) == (route, reply(expected))
                    assert completion["baton"]["acceptance_length"] == expected.served.acceptance_length
                answers.append(ask_about(served, "image_a.png"))
                assert answers[-1]["baton"]["route"] == route
            rounds, accepted = sum(each._rounds for each in alone), sum(each._accepted for each in alone)
            assert served.metric("baton_draft_rounds_total") > 2 * rounds
            assert served.metric("baton_accepted_drafts_total") >= 2 * accepted > 0
            assert served.metric("baton_accepted_drafts_total", position="0") > 0
    assert len({tuple(token_ids(answer)) for answer in answers}) == 1


def test_mini_recalls_every_definition_by_the_remote_route(reference_data, thorough):
    """Each answer's digits come from decode steps that read transferred rows. On a GPU this runs in bfloat16."""
    folder = reference_data / "golden" / "deepseek-v4.1-mini"
    cases = [json.loads(line) for line in (folder / "recall.jsonl").read_text().splitlines()]
    cases = cases if thorough else sorted(cases, key=lambda case: len(case["prompt_ids"]))[:12]
    with serve(folder, "policy.type=always_remote") as served:
        completions = served.complete_all([case["prompt_ids"] for case in cases], max_tokens=6)
        served.wait_until_idle()
    assert {completion["baton"]["route"] for completion in completions} == {"remote"}
    right = sum(
        token_ids(completion) == case["answer_ids"] for case, completion in zip(cases, completions, strict=True)
    )
    assert right == len(cases) == (200 if thorough else 12)
