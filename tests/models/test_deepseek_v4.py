"""DeepSeek-V4 and V4-Vision against the reference's goldens, and their images through the engine."""

import msgspec
import pytest
import torch

from baton.config.load import load_config
from baton.config.schema import SpeculationConfig
from baton.models.registry import load_model
from baton.sampling import Sampling
from tests.support.direct import DirectRunner
from tests.support.families import EXACT
from tests.support.in_process import SMALL, InProcessCluster, reply
from tests.support.v4_tiny import CASES, GOLDEN, VISION, images_of, write_mtp
from tests.support.v41_tiny import EXACT_TOLERANCE, feed, load_exact


@pytest.fixture(scope="module")
def models(device, tmp_path_factory):
    """The blocks of one are smaller than a compressed group, and the other's larger."""
    mtp = write_mtp(tmp_path_factory.mktemp("mtp"))
    return {
        "vision": load_exact(VISION, device, SpeculationConfig(), block_tokens=16).model,
        "mtp": load_exact(mtp, device, SpeculationConfig(draft_tokens=4), block_tokens=256).model,
    }


def assert_golden(values, name, field, rows=slice(None)):
    torch.testing.assert_close(values.cpu(), GOLDEN[f"{name}.{field}"][rows], **EXACT_TOLERANCE)


def chunk_sizes(case, images):
    """Uneven, and never ending inside an image."""
    length = len(case["input_ids"])
    ends = {1, 2, 7, 30, 31, 126, 129, 250, length, *(edge for image in images for edge in (image.start, image.stop))}
    ends = sorted(end for end in ends if end <= length and not any(each.start < end < each.stop for each in images))
    return torch.tensor([0, *ends]).diff().tolist()


@pytest.mark.parametrize("name", CASES)
def test_logits_and_drafts_at_every_depth_match_the_goldens(name, models, device):
    case = CASES[name]
    runner, images = DirectRunner(models[case["model"]], device, sequences=1), images_of(case)
    runner.images[0] = images
    prompt = feed(runner, case["input_ids"], chunk_sizes(case, images))
    assert_golden(prompt.logsumexp(1), name, "prompt_lse")
    if case["model"] == "vision":
        assert_golden(prompt[case["positions"]], name, "prompt_logits")

    steps, drafts = [prompt[-1]], []
    for token, expected in zip(case["greedy"], case["draft_tokens"], strict=True):
        tokens, logits, confidence = runner.draft({0: token})
        assert tokens[0].tolist() == expected
        if case["model"] == "vision":
            golden = GOLDEN[f"{name}.draft_confidence"][len(drafts)].sigmoid()
            torch.testing.assert_close(confidence[0].cpu(), golden, atol=2.5e-5, rtol=0)  # 1e-4 before the sigmoid
        drafts.append(logits[0])
        steps.append(runner.step({0: [token, *expected]}, speculative=True)[0].cpu())
        runner.lengths[0] -= len(expected)  # all are rejected
    assert_golden(torch.stack(steps[:-1]), name, "greedy_logits")
    assert_golden(torch.stack(drafts)[[0, 15]], name, "draft_logits")
    assert_golden(torch.stack(drafts).logsumexp(2), name, "draft_lse")


def test_mtp_matches_at_prompt_positions_around_the_window(models, device):
    tokens, runner = CASES["mtp_text_121"]["input_ids"], DirectRunner(models["mtp"], device, sequences=1)
    for position in (1, 2, 31, 32, 33, 34, 120):
        runner.step({0: tokens[runner.lengths[0] : position]})
        first_draft = runner.draft({0: tokens[position]})[1][0, 0]
        assert_golden(first_draft.logsumexp(0), "mtp_text_121", "mtp_prompt_lse", position - 1)


def test_images_and_text_share_a_ragged_batch(models, device):
    names, runner = ["text_121", "two_images", "text_3", "strip_image"], DirectRunner(models["vision"], device)
    runner.images = [images_of(CASES[name]) for name in names]
    logits = runner.step({row: CASES[name]["input_ids"] for row, name in enumerate(names)})
    for name, own in zip(names, logits.split([len(CASES[name]["input_ids"]) for name in names]), strict=True):
        assert_golden(own[CASES[name]["positions"]], name, "prompt_logits")


@pytest.mark.parametrize("route", ["local", "remote"])
def test_the_engine_never_splits_an_image_or_shares_cache_between_two(route):
    settings = [f"model.name={VISION}", *EXACT, *SMALL, "model.block_tokens=16", f"policy.type=always_{route}"]
    config = load_config(overrides=[*settings, "prefill.step_tokens=24", "decode.step_tokens=24"])
    loaded, case = load_model(config.model, config.speculation), CASES["one_image"]
    prompt, (image,) = case["input_ids"], images_of(case)
    other = msgspec.structs.replace(image, pixels=image.pixels[::-1], digest=b"another picture")
    direct = DirectRunner(loaded.model, loaded.device, sequences=1)
    direct.images[0] = [other]
    expected = {image: GOLDEN["one_image.greedy_logits"][0], other: direct.step({0: prompt})[-1].cpu()}
    assert (expected[image] - expected[other]).abs().max() > 0.01
    longer, cached = prompt + case["greedy"][:5], []

    with InProcessCluster(loaded, config) as cluster:

        def serve(tokens, picture):
            request = cluster.submit(tokens, Sampling(max_tokens=6, top_logprobs=4), images=(picture,))
            cluster.run_until(lambda: "ended" in request.times)
            cached.append(request.cached_tokens)
            return request

        for picture in (image, other):
            served = torch.tensor(serve(prompt, picture).unread.logprobs[0].top_values)
            torch.testing.assert_close(served, expected[picture].log_softmax(0).topk(4).values, **EXACT_TOLERANCE)
        assert reply(serve(longer, image)) == case["greedy"][5:11]
        assert reply(serve(prompt, image)) == case["greedy"][:6]  # its last block boundary lies inside the image
        cluster.assert_nothing_held()
    assert cached[1] <= image.start < image.stop <= cached[2]
    assert cached[3] <= image.start
