"""Prompts with images, against the tiny checkpoint's goldens."""

import json
import shutil

import msgspec
import pytest
import torch

from baton.config.schema import SpeculationConfig
from tests.support.direct import DirectRunner
from tests.support.plain_v41 import PlainV41
from tests.support.v41_tiny import CASES, EXACT_TOLERANCE, GOLDEN, TINY, feed, images_of, load_exact, tiny_model

IMAGE_CASES = ["image", "two_images"]
IMAGE_TOKEN = 511


def runner_for(name, model, device):
    runner = DirectRunner(model, device)
    runner.images[0] = images_of(name)
    return runner


@pytest.mark.parametrize("name", IMAGE_CASES)
def test_the_aligner_gives_the_golden_vectors(name, device):
    for file, image in zip(CASES[name]["images"], images_of(name), strict=True):
        is_vector = torch.tensor(CASES[name]["token_types"][image.start : image.stop]) == 1
        expected = GOLDEN[f"vision/{file.removesuffix('.png')}/aligned"]
        torch.testing.assert_close(tiny_model(device).encode_image(image).cpu()[is_vector], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("chunk_sizes", [[512], [3, 1, 12, 6, 1, 8, 16]], ids=["whole", "uneven"])
@pytest.mark.parametrize("name", IMAGE_CASES)
def test_exact_logits_and_drafts(name, chunk_sizes, device):
    case, runner = CASES[name], runner_for(name, tiny_model(device, speculation=SpeculationConfig()), device)
    reply = case["variants"]["exact"]["greedy_ids"]
    prompt = feed(runner, case["prompt_ids"], chunk_sizes)[case["prompt_logit_positions"]]
    steps = feed(runner, reply[:1], [1])
    drafted = runner.draft({0: reply[1]})[1][0].cpu()
    steps = torch.cat([prompt[-1:], steps, feed(runner, reply[1:5], [1])])
    torch.testing.assert_close(prompt, GOLDEN[f"{name}/exact/prompt_logits"], **EXACT_TOLERANCE)
    torch.testing.assert_close(steps, GOLDEN[f"{name}/exact/step_logits"][:6], **EXACT_TOLERANCE)
    torch.testing.assert_close(drafted, GOLDEN[f"{name}/exact/draft_logits"], **EXACT_TOLERANCE)


def test_a_replay_floor_may_lie_inside_an_image(device):
    """Cut at the floor, the second chunk needs no tail. Whole, its image positions must carry over to one."""
    prompt, results = CASES["two_images"]["prompt_ids"], []
    for chunk_sizes in ([512], [len(prompt) - 16]):
        runner = runner_for("two_images", tiny_model(device, decoder_replay=True), device)
        runner.floors[0] = runner.spec.replay_floor(len(prompt))
        results.append(feed(runner, prompt, chunk_sizes))
    torch.testing.assert_close(*results, **EXACT_TOLERANCE)


def test_an_image_token_outside_any_image_is_text(device):
    text = [0, 54, IMAGE_TOKEN, IMAGE_TOKEN, 381, 498]
    runner = runner_for("image", tiny_model(device), device)
    logits = runner.step({0: CASES["image"]["prompt_ids"], 1: text})[-len(text) :]
    torch.testing.assert_close(logits.cpu(), PlainV41(TINY).logits(text), **EXACT_TOLERANCE)


def test_a_span_of_the_wrong_length_is_refused(device):
    with pytest.raises(ValueError, match="takes 17 positions, not 18"):
        tiny_model(device).encode_image(msgspec.structs.replace(images_of("image")[0], length=18))


@pytest.mark.parametrize("flat", [True, False])
def test_the_text_decoder_loads_without_a_tower(flat, tmp_path, device):
    folder = shutil.copytree(TINY, tmp_path / "tiny", copy_function=shutil.copyfile)
    config = json.loads((TINY / "config.json").read_text())
    del config["vision_config"]
    if flat:
        config |= config.pop("text_config")
    (folder / "config.json").write_text(json.dumps(config))
    model = load_exact(folder, device).model
    logits = feed(DirectRunner(model, device), CASES["len7"]["prompt_ids"], [512])
    torch.testing.assert_close(logits, GOLDEN["len7/exact/prompt_logits"], **EXACT_TOLERANCE)
    with pytest.raises(NotImplementedError, match="takes no images"):
        model.encode_image(images_of("image")[0])


@pytest.mark.gpu
def test_the_bfloat16_tower_has_no_gross_error(device):
    image = images_of("two_images")[1]
    exact, rounded = (tiny_model(device, dtype=dtype).encode_image(image).float() for dtype in ("float32", "bfloat16"))
    assert (rounded - exact).norm() < 0.05 * exact.norm()
