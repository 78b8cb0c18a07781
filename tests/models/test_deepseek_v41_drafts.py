"""DSpark against the tiny checkpoint's goldens. Output equality cannot catch a broken draft chain."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import SpeculationConfig
from baton.errors import ConfigError
from tests.support.direct import POISON, DirectRunner
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, TINY, feed, load_exact, tiny_model

AUTO = SpeculationConfig()


def reply(name):
    return TEXT_CASES[name]["variants"]["exact"]["greedy_ids"]


def started(model, device, names):
    """A runner whose sequences have run their prompts and first tokens, where the goldens' round 0 begins."""
    runner = DirectRunner(model, device)
    runner.step({seq: TEXT_CASES[name]["prompt_ids"] + reply(name)[:1] for seq, name in enumerate(names)})
    return runner


def assert_golden_round(runner, names, number):
    drafts, logits, confidence = runner.draft({seq: reply(name)[number + 1] for seq, name in enumerate(names)})
    depth = runner.model.drafter.tokens
    for seq, name in enumerate(names):
        assert drafts[seq].tolist() == TEXT_CASES[name]["variants"]["exact"]["draft_ids"][number][:depth]
        expected = GOLDEN[f"{name}/exact/draft_confidence"][number, :depth]
        torch.testing.assert_close(confidence[seq].cpu(), expected.sigmoid(), atol=0, rtol=1e-4)
        if number == 0:
            expected = GOLDEN[f"{name}/exact/draft_logits"][:depth]
            torch.testing.assert_close(logits[seq].cpu(), expected, **EXACT_TOLERANCE)


@pytest.mark.parametrize("names", [list(TEXT_CASES)[first::3] for first in range(3)], ids="+".join)
def test_every_round_at_every_depth(names, device):
    runner = started(tiny_model(device, speculation=AUTO), device, names)
    for number in range(15):
        assert_golden_round(runner, names, number)
        runner.step({seq: [reply(name)[number + 1]] for seq, name in enumerate(names)})


def test_fewer_drafts_still_come_from_a_whole_block(device):
    model, names = tiny_model(device, speculation=SpeculationConfig(draft_tokens=2)), ["len7", "len30"]
    assert (model.drafter.tokens, model.drafter.reach) == (2, 5)
    assert_golden_round(started(model, device, names), names, 0)


@pytest.mark.parametrize(("name", "accepted"), [("len7", [0]), ("len7", [5]), ("len30", [1, 4, 0, 2, 3])], ids=str)
def test_rejected_drafts_leave_no_trace(name, accepted, device):
    runner, tokens = started(tiny_model(device, speculation=AUTO, block_tokens=8), device, [name]), reply(name)
    anchor, accepted = 1, itertools.cycle(accepted)
    while anchor < 15:
        assert_golden_round(runner, [name], anchor - 1)
        right = tokens[anchor:15][: 1 + next(accepted)]
        logits = runner.step({0: [*right, 77, 300, 5, 410, 9][:6]}, speculative=True)
        runner.lengths[0] -= 6 - len(right)
        expected = GOLDEN[f"{name}/exact/step_logits"][anchor + 1 :][: len(right)]
        torch.testing.assert_close(logits[: len(right)].cpu(), expected, **EXACT_TOLERANCE)
        anchor += len(right)


def beside_padding(name, device):
    """Sequence 1 lives in the scratch block, and finds it poisoned."""
    runner = started(tiny_model(device, speculation=AUTO), device, [name])
    for table in runner.tables.values():
        table[2].zero_()
    runner.lengths[1] = 41
    return runner


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, on meeting NaN
def test_drafts_through_triton_beside_padding_that_holds_nan(device, request):
    runner = beside_padding("len49", device)
    request.getfixturevalue("triton_path")
    _, logits, _ = runner.draft({0: reply("len49")[1], 1: 0})
    assert logits[1].isnan().all()
    torch.testing.assert_close(logits[0].cpu(), GOLDEN["len49/exact/draft_logits"], **EXACT_TOLERANCE)


def test_verification_beside_padding_that_holds_nan(device):
    runner = beside_padding("len49", device)
    batch = runner.batch({0: (50, reply("len49")[1:4]), 1: (41, [0, 0])})
    logits = runner.model.forward(replace(batch, is_decode=True, max_context=512), runner.cache)
    assert logits[3:].isnan().all()
    torch.testing.assert_close(logits[:3].cpu(), GOLDEN["len49/exact/step_logits"][2:5], **EXACT_TOLERANCE)


def test_decoder_replay_fills_the_draft_window_however_the_prompt_is_cut(device):
    prompt, results = TEXT_CASES["len49"]["prompt_ids"], []
    for chunk_sizes in ([512], [3, 1, 17, 2, 8, 33]):
        runner = DirectRunner(tiny_model(device, speculation=AUTO, decoder_replay=True), device)
        runner.floors[0] = runner.spec.replay_floor(len(prompt))
        feed(runner, prompt, chunk_sizes)
        results.append(runner.draft({0: 7})[1])
    torch.testing.assert_close(*results, **EXACT_TOLERANCE)
    assert [group.name for group in runner.spec.groups if group.private] == ["decoder_window", "draft_window"]


@pytest.mark.parametrize("kind", ["floors", "window_floors"])
def test_drafts_read_nothing_below_a_floor(kind, device):
    runner = DirectRunner(tiny_model(device, speculation=AUTO), device)
    runner.step({0: TEXT_CASES["len30"]["prompt_ids"][:24]})
    for stage in range(3):
        runner.cache[f"mtp.{stage}.window_rows"].view(torch.uint8)[runner.tables["draft_window"][1, 0]] = POISON
    getattr(runner, kind)[0] = 16
    assert runner.draft({0: 7})[1].isfinite().all()
    getattr(runner, kind)[0] = 15
    assert runner.draft({0: 7})[1].isnan().all()


def test_more_drafts_than_a_block_are_refused(device):
    with pytest.raises(ConfigError, match=r"speculation\.draft_tokens: 6 is more than the 5"):
        load_exact(TINY, device, SpeculationConfig(draft_tokens=6))


@pytest.mark.parametrize("missing", ["tensors", "config", "method"])
def test_without_a_drafter_nothing_is_cached_for_one(missing, tmp_path, device):
    folder = shutil.copytree(TINY, tmp_path / "tiny", copy_function=shutil.copyfile)
    if missing == "tensors":
        tensors = load_file(TINY / "model.safetensors")
        save_file({name: tensors[name] for name in tensors if "mtp." not in name}, folder / "model.safetensors")
    elif missing == "config":
        config = json.loads((TINY / "config.json").read_text())
        config["text_config"]["num_nextn_predict_layers"] = 0
        (folder / "config.json").write_text(json.dumps(config))
    model = load_exact(folder, device, SpeculationConfig(method="ngram") if missing == "method" else AUTO).model
    assert model.drafter is None
    assert "draft_window" not in [group.name for group in model.cache_spec.groups]


@pytest.mark.gpu
@torch.inference_mode()
def test_a_captured_round_replays_at_a_later_position(device):
    runner = DirectRunner(tiny_model(device, speculation=AUTO, dtype="bfloat16", kv_cache="native"), device)
    tokens = TEXT_CASES["len49"]["prompt_ids"]
    runner.step({0: tokens[:30]})

    def batches(at):
        spans = [{0: (at, tokens[at : at + 6])}, {0: (at + 6, [tokens[at + 6]])}]
        return [replace(runner.batch(span), max_context=512, is_decode=True) for span in spans]

    def run_round(verified, anchors):
        logits = runner.model.forward(verified, runner.cache)
        return logits, *runner.model.drafter.draft(anchors, runner.cache, lambda scores, _: scores.argmax(1).int())

    captured, later = batches(30), batches(35)
    run_round(*captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_round(*captured)
    for old, new in zip(captured, later, strict=True):
        old.tokens.copy_(new.tokens)
        old.positions.copy_(new.positions)
        for group, slots in old.slots.items():
            slots.copy_(new.slots[group])
    graph.replay()
    for replayed, eager in zip(results, run_round(*later), strict=True):
        assert torch.equal(replayed, eager)
