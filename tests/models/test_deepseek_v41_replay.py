"""Each mode of bounded replay against a plain whole-sequence implementation of its rule."""

import pytest
import torch

from baton.config.schema import SpeculationConfig
from baton.errors import ConfigError
from tests.support.direct import DirectRunner
from tests.support.plain_v41 import PlainV41
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, TINY, copy_groups, feed, tiny_model

WINDOW = 16
AUTO = SpeculationConfig()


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


@pytest.mark.parametrize(
    "chunk_sizes",
    [[512], [3, 1, 17, 2, 8, 33], pytest.param([14], marks=pytest.mark.thorough)],
    ids=["whole", "uneven", "even"],
)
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


@pytest.mark.parametrize("decoder_replay", [False, True])
@pytest.mark.parametrize(("hit", "chunk_sizes"), [(64, [512]), (80, [3, 1, 17, 2, 8, 33]), (16, [512])])
def test_encoder_replay_follows_its_rule(hit, chunk_sizes, decoder_replay, plain, device):
    prompt, reply = prompt_and_reply("len100")
    model = tiny_model(device, decoder_replay=decoder_replay, encoder_replay=True)
    spec, earlier, runner = model.cache_spec, DirectRunner(model, device), DirectRunner(model, device)
    assert (spec.rebuild_tokens, spec.rebuild_lead) == (WINDOW, 4)
    earlier.step({0: prompt[:hit]})
    copy_groups(earlier, runner, {"history"})
    runner.cache["engram.tokens"].fill_(2**31 - 5)  # unlike the usual poison, this is no padding id
    window_floor, floor = hit - spec.rebuild_tokens, spec.replay_floor(len(prompt))
    runner.lengths[0] = start = max(0, window_floor - spec.rebuild_lead)
    runner.held[0], runner.window_floors[0], runner.floors[0] = hit, window_floor, floor
    logits = torch.cat([feed(runner, prompt[start:], chunk_sizes), feed(runner, reply, [1])])

    expected = plain.logits(prompt + reply, floor, window_floor, held=hit)
    torch.testing.assert_close(logits[-len(expected) :], expected, **EXACT_TOLERANCE)
    cold = plain.logits(prompt + reply, floor)[-len(expected) :]
    assert ((expected - cold).abs().max() > 1e-2) == (window_floor > 0)


@pytest.mark.parametrize("name", ["len17", "len49", "len100"])
def test_replay_on_generation_equals_decoder_replay(name, plain, device):
    prompt, reply = prompt_and_reply(name)
    encoder = DirectRunner(tiny_model(device, decoder_replay=True, encoder_only=True, speculation=AUTO), device)
    whole = DirectRunner(tiny_model(device, decoder_replay=True, speculation=AUTO), device)
    assert encoder.model.drafter is None
    assert encoder.spec.groups == tuple(group for group in whole.spec.groups if not group.private)
    floor = encoder.floors[0] = whole.floors[0] = whole.lengths[0] = encoder.spec.replay_floor(len(prompt))
    assert feed(encoder, prompt[:floor], [21]).shape == (0, 512)
    copy_groups(encoder, whole, {group.name for group in encoder.spec.groups})
    logits = torch.cat([feed(whole, prompt[floor:], [512]), feed(whole, reply, [1])])
    torch.testing.assert_close(logits, plain.logits(prompt + reply, floor), **EXACT_TOLERANCE)


def test_the_encoder_half_is_refused_without_decoder_replay(device):
    with pytest.raises(ConfigError, match=r"model\.replay_on_generation.*model\.decoder_replay"):
        tiny_model(device, encoder_only=True)
