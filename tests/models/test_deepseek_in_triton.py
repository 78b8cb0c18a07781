"""Whole V4, V3.2, V3 and GLM models on their Triton kernels."""

import json
from dataclasses import replace

import pytest
import torch

from baton.config.schema import SpeculationConfig
from baton.images import Image
from benchmarks import glm_slices, v4_slice, v4_vision_slice, v32_slice
from tests.support.deepseek_checkpoints import SMALLEST_GLM5, SMALLEST_V4, SMALLEST_V32, write_glm5, write_v4, write_v32
from tests.support.direct import DirectRunner
from tests.support.glm5_next_checkpoints import SMALLEST, write_glm5_next
from tests.support.v41_tiny import EXACT_TOLERANCE, load_exact

CPU = torch.device("cpu")
PROMPTS = {0: range(3, 33), 1: range(40, 46)}
WRITERS = {
    "v4": lambda folder: write_v4(folder, **SMALLEST_V4),
    "v3.2": lambda folder: write_v32(folder, **SMALLEST_V32),
    "v3": lambda folder: write_v32(folder, **SMALLEST_V32, model_type="deepseek_v3"),
    "glm-5": lambda folder: write_glm5(folder, **SMALLEST_GLM5),
    "glm-5-next": lambda folder: write_glm5_next(folder, **SMALLEST),
}
THIN_SLICES = {
    "v4": v4_slice.slice_config() | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0]},
    "v4-vision": v4_vision_slice.slice_config()
    | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0, 0, 0], "dspark_target_layer_ids": [1, 2, 3]},
    "v3.2": v32_slice.slice_config(layers=4),
    "glm-5": glm_slices.glm5_config(layers=4, experts=16),
    "glm-5-next": glm_slices.glm5_next_config(layers=4, experts=9),
}


@torch.inference_mode()
def verify_and_draft(runner):
    """Beside a padding sequence, whose blocks hold NaN."""
    runner.lengths.append(0)
    runner.floors, runner.window_floors, runner.held, runner.images = [0] * 3, [0] * 3, [0] * 3, [[]] * 3
    runner.tables = {name: torch.cat([table, table[:1]]) for name, table in runner.tables.items()}
    verified = runner.step({0: [7, 8, 9], 1: [5, 6], 2: [0]}, speculative=True)[:-1]
    runner.lengths[0], runner.lengths[2] = runner.lengths[0] - 1, 0
    return torch.cat([verified, runner.draft({0: 11, 2: 0})[1][0]]).cpu()


@pytest.mark.thorough_except("v4", "v3", "glm-5", "glm-5-next")  # GLM-5 has all of V3.2's kernels
@pytest.mark.parametrize("family", WRITERS)
def test_verification_and_drafts_equal_the_references(family, device, tmp_path, request):
    folder, speculation = WRITERS[family](tmp_path), SpeculationConfig(draft_tokens=2)
    reference, kernels = (
        DirectRunner(load_exact(folder, where, speculation, block_tokens=8).model, where, sequences=2)
        for where in (CPU, device)
    )
    torch.testing.assert_close(kernels.step(PROMPTS).cpu(), reference.step(PROMPTS), **EXACT_TOLERANCE)
    expected = verify_and_draft(reference)
    request.getfixturevalue("triton_path")
    torch.testing.assert_close(verify_and_draft(kernels), expected, **EXACT_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", THIN_SLICES)
@torch.inference_mode()
def test_a_graph_at_released_widths_replays_at_a_later_position(name, device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(THIN_SLICES[name]))
    model = load_exact(
        tmp_path, device, SpeculationConfig(), weights="random", dtype="bfloat16", kv_cache="native"
    ).model
    runner = DirectRunner(model, device, sequences=1, max_length=4096)
    if name == "v4-vision":
        runner.images[0] = [Image(3, 366, 588, 1036, bytes(range(252)) * 7252, b"", indivisible=True)]
    assert 0.5 < runner.step({0: range(2302)})[-64:].std() < 2
    captured, later = (replace(runner.batch({0: (at, [at])}), max_context=model.max_length) for at in (2302, 2303))

    def draft_and_run(batch):
        drafts, _ = model.drafter.draft(batch, runner.cache, lambda logits, depth: logits.argmax(1).int())
        return drafts, model.forward(batch, runner.cache)

    draft_and_run(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = draft_and_run(captured)
    captured.tokens.copy_(later.tokens)
    captured.positions.copy_(later.positions)
    for group, slots in captured.slots.items():
        slots.copy_(later.slots[group])
    before = {group: arena.clone() for group, arena in runner.cache.arenas.items()}
    graph.replay()
    assert 0.5 < replayed[1].std() < 2
    for group, arena in before.items():  # a step advances recurrent state in place
        runner.cache.arenas[group].copy_(arena)
    assert all(map(torch.equal, replayed, draft_and_run(later)))
