"""The whole model against the tiny checkpoint's goldens."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.mhc import mix_streams
from baton.models.deepseek_v41.engram import Engram, EngramAddresses
from baton.models.deepseek_v41.layer import Layer
from baton.models.layers.moe import MoE
from tests.support.direct import DirectRunner
from tests.support.recording import record_calls
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, feed, tiny_model

WHOLE, UNEVEN = [512], [3, 1, 17, 2, 8, 33]


def run_case(model, device, name, variant, chunk_sizes, steps=16):
    """Prompt logits at the golden positions, and the logits of `steps` steps fed with the golden tokens."""
    case, runner = TEXT_CASES[name], DirectRunner(model, device)
    prompt = feed(runner, case["prompt_ids"], chunk_sizes)
    decoded = feed(runner, case["variants"][variant]["greedy_ids"][: steps - 1], [1])
    return prompt[case["prompt_logit_positions"]], torch.cat([prompt[-1:], decoded])


def assert_logits(name, variant, prompt, steps, tolerance):
    torch.testing.assert_close(prompt, GOLDEN[f"{name}/{variant}/prompt_logits"], **tolerance)
    torch.testing.assert_close(steps, GOLDEN[f"{name}/{variant}/step_logits"][: len(steps)], **tolerance)


@pytest.fixture
def step_count(name, chunk_sizes, thorough):
    """A few steps show whether a prompt has left the right cache. Two cases also decode across the window's edge."""
    return 16 if thorough or (chunk_sizes == WHOLE and name in ("len7", "len100")) else 4


@pytest.mark.parametrize("chunk_sizes", [WHOLE, UNEVEN], ids=["whole", "uneven"])
@pytest.mark.parametrize("name", TEXT_CASES)
def test_exact_logits(name, chunk_sizes, step_count, device):
    logits = run_case(tiny_model(device), device, name, "exact", chunk_sizes, step_count)
    assert_logits(name, "exact", *logits, EXACT_TOLERANCE)


@pytest.mark.thorough
def test_exact_logits_through_triton(triton_path, device):
    assert_logits("len2", "exact", *run_case(tiny_model(device), device, "len2", "exact", WHOLE, 2), EXACT_TOLERANCE)


def test_exact_logits_of_sequences_that_share_steps(device):
    cases = [TEXT_CASES[name] for name in ("len1", "len17", "len100", "len30")]
    runner = DirectRunner(tiny_model(device), device)
    runner.step({seq: case["prompt_ids"] for seq, case in enumerate(cases)})
    for step in range(1, 4):
        logits = runner.step(
            {seq: [case["variants"]["exact"]["greedy_ids"][step - 1]] for seq, case in enumerate(cases)}
        )
        expected = torch.stack([GOLDEN[f"{case['name']}/exact/step_logits"][step] for case in cases])
        torch.testing.assert_close(logits.cpu(), expected, **EXACT_TOLERANCE)


@pytest.mark.parametrize("chunk_sizes", [WHOLE, UNEVEN], ids=["whole", "uneven"])
@pytest.mark.parametrize("name", [name for name in TEXT_CASES if name not in ("len49", "len301")])
def test_rounded_caches_give_the_golden_tokens(name, chunk_sizes, step_count, device):
    """One flipped rounding moves later logits far, so only short prompts have a bound; see tests/data/README.md."""
    model = tiny_model(device, kv_cache="native")
    prompt, steps = run_case(model, device, name, "cache_rounded", chunk_sizes, step_count)
    assert steps.argmax(1).tolist() == TEXT_CASES[name]["variants"]["cache_rounded"]["greedy_ids"][:step_count]
    if name in ("len2", "len7"):
        assert_logits(name, "cache_rounded", prompt, steps, {"atol": 2e-2, "rtol": 0})


def test_every_layer_follows_the_trace(monkeypatch, device):
    layers = record_calls(monkeypatch, Layer, "after_attention")
    experts = record_calls(monkeypatch, MoE, "__call__")
    engrams = record_calls(monkeypatch, Engram, "__call__")
    lookups = record_calls(monkeypatch, EngramAddresses, "__call__")
    DirectRunner(tiny_model(device), device).step({0: TEXT_CASES["len49"]["prompt_ids"]})

    def check(key, actual):
        expected = GOLDEN[f"trace/exact/{key}"].float()
        torch.testing.assert_close(actual.float().cpu(), expected, **EXACT_TOLERANCE, msg=lambda text: f"{key}: {text}")

    check("engram_hash_ids", torch.stack(list(lookups[0][1].values()), 1))
    for layer, (_, streams) in zip((1, 4), engrams, strict=True):
        check(f"layers.{layer}.after_engram", streams.values[-8:])
    for layer, ((_, attended, *_), streams), ((moe, x, *_), _) in zip(range(12), layers, experts, strict=True):
        check(f"layers.{layer}.attn_out", attended)
        check(f"layers.{layer}.experts", moe.route(x)[0].sort().values)
        check(f"layers.{layer}.stream", mix_streams(streams)[0])
        check(f"layers.{layer}.next_pre", streams.gates[:, :4])


@pytest.mark.parametrize("wanted", [[], [29, 4]])
def test_only_the_wanted_logits_are_returned(wanted, device):
    case, runner = TEXT_CASES["len30"], DirectRunner(tiny_model(device), device)
    batch = runner.batch({0: (0, case["prompt_ids"])})
    logits = runner.model.forward(replace(batch, outputs=batch.outputs[wanted]), runner.cache)
    expected = GOLDEN["len30/exact/prompt_logits"][[case["prompt_logit_positions"].index(at) for at in wanted]]
    torch.testing.assert_close(logits.cpu(), expected, **EXACT_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TEXT_CASES)
def test_bfloat16_has_no_gross_error(name, device):
    """The reference's own bfloat16 run is off by up to 0.44 rms, on logits whose standard deviation is 2.5."""
    model = tiny_model(device, dtype="bfloat16", kv_cache="native")
    _, steps = run_case(model, device, name, "cache_rounded", UNEVEN)
    assert (steps - GOLDEN[f"{name}/cache_rounded/step_logits"]).square().mean().sqrt() < 0.66


@pytest.mark.gpu
@torch.inference_mode()
def test_a_captured_step_replays_at_a_later_position(device):
    runner = DirectRunner(tiny_model(device, dtype="bfloat16", kv_cache="native"), device)
    tokens = TEXT_CASES["len49"]["prompt_ids"]
    runner.step({0: tokens[:40]})
    captured, later = (replace(runner.batch({0: (at, [tokens[at]])}), max_context=512) for at in (40, 41))
    runner.model.forward(captured, runner.cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = runner.model.forward(captured, runner.cache)
    captured.tokens.copy_(later.tokens)
    captured.positions.copy_(later.positions)
    for group, slots in captured.slots.items():
        slots.copy_(later.slots[group])
    graph.replay()
    assert torch.equal(logits, runner.model.forward(later, runner.cache))
