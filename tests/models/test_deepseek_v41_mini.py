"""The trained mini checkpoint's loss, against what DeepSeek's reference model measured."""

import json

import pytest
import torch
from torch.nn import functional

from tests.support.direct import DirectRunner
from tests.support.v41_tiny import feed, load_exact


@pytest.fixture(scope="module")
def mini(reference_data):
    return reference_data / "golden" / "deepseek-v4.1-mini"


def prompt_losses(mini, device, count, **settings):
    model, losses = load_exact(mini, device, **settings).model, []
    for line in (mini / "prompts.jsonl").read_text().splitlines()[:count]:
        tokens = json.loads(line)["prompt_ids"]
        logits = feed(DirectRunner(model, device, sequences=1, max_length=1024), tokens, [333])
        losses.append(functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))
    return torch.stack(losses)


def expected_losses(mini, variant, count):
    return torch.tensor(json.loads((mini / "expected.json").read_text())["loss"][variant]["per_prompt_nll"][:count])


def test_exact_loss(mini, device):
    torch.testing.assert_close(prompt_losses(mini, device, 4), expected_losses(mini, "exact", 4), atol=1e-4, rtol=0)


def test_loss_with_rounded_caches(mini, device):
    """The bound is half of what rounding the caches costs in all (0.007)."""
    losses = prompt_losses(mini, device, 8, kv_cache="native")
    assert losses.mean().item() == pytest.approx(expected_losses(mini, "cache_rounded", 8).mean().item(), abs=0.0035)


@pytest.mark.gpu
def test_bfloat16_loss(mini, device):
    """Going to bfloat16 moves the reference's loss by up to 0.03 on a prompt, and by 0.005 on average."""
    losses, expected = (
        prompt_losses(mini, device, 32, dtype="bfloat16", kv_cache="native"),
        expected_losses(mini, "bf16", 32),
    )
    torch.testing.assert_close(losses, expected, atol=0.05, rtol=0)
    assert losses.mean().item() == pytest.approx(expected.mean().item(), abs=0.01)
