"""Decoder bounded replay against a plain whole-sequence implementation of its rule."""

import pytest
import torch

from tests.support.direct import DirectRunner
from tests.support.plain_v41 import PlainV41
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, TINY, feed, tiny_model

WINDOW = 16


@pytest.fixture(scope="module")
def plain():
    return PlainV41(TINY)


def prompt_and_reply(name):
    return TEXT_CASES[name]["prompt_ids"], TEXT_CASES[name]["variants"]["exact"]["greedy_ids"][:4]


def test_the_plain_model_matches_the_goldens_until_it_is_given_a_floor(plain):
    case = TEXT_CASES["len100"]
    logits = plain.logits(case["prompt_ids"])
    expected = GOLDEN["len100/exact/prompt_logits"]
    torch.testing.assert_close(logits[case["prompt_logit_positions"]], expected, **EXACT_TOLERANCE)
    assert (plain.logits(case["prompt_ids"], floor=100 - WINDOW)[-1] - logits[-1]).abs().max() > 1e-2


@pytest.mark.parametrize("chunk_sizes", [[512], [3, 1, 17, 2, 8, 33], [14]], ids=["whole", "uneven", "even"])
@pytest.mark.parametrize("name", ["len7", "len16", "len17", "len30", "len49", "len100"])
def test_replay_follows_its_rule_however_the_prompt_is_cut(name, chunk_sizes, plain, device):
    prompt, reply = prompt_and_reply(name)
    runner = DirectRunner(tiny_model(device, decoder_replay=True), device)
    runner.floors[0] = runner.spec.replay_floor(len(prompt))
    logits = torch.cat([feed(runner, prompt, chunk_sizes), feed(runner, reply, [1])])
    expected = plain.logits(prompt + reply, floor=max(0, len(prompt) - WINDOW))
    torch.testing.assert_close(logits, expected, **EXACT_TOLERANCE)


def test_sequences_before_across_and_past_their_floors_share_a_step(plain, device):
    prompts = [TEXT_CASES[name]["prompt_ids"] for name in ("len100", "len49", "len7")]
    runner = DirectRunner(tiny_model(device, decoder_replay=True), device)
    runner.floors[:3] = [runner.spec.replay_floor(len(prompt)) for prompt in prompts]
    before, across, past = (plain.logits(prompt, floor) for prompt, floor in zip(prompts, (84, 33, 0), strict=True))
    first = runner.step({0: prompts[0][:51], 1: prompts[1][:40], 2: prompts[2][:5]})
    torch.testing.assert_close(first.cpu(), torch.cat([across[:7], past[:5]]), **EXACT_TOLERANCE)
    second = runner.step({2: prompts[2][5:], 0: prompts[0][51:], 1: prompts[1][40:]})
    torch.testing.assert_close(second.cpu(), torch.cat([past[5:], before, across[7:]]), **EXACT_TOLERANCE)
