"""Attention sublayers alone, fed the reference's own inputs from the tiny checkpoint's trace."""

import json
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from baton.config.schema import ModelConfig
from baton.errors import CheckpointError
from baton.kernels.gemm.activations import Input
from baton.kernels.indexer.logits import triton_kernel
from baton.kernels.norm.rms.reference import rms_norm_torch
from baton.models.base import ModelSource
from baton.models.deepseek import selection
from baton.models.deepseek.attention import AttentionState
from baton.models.deepseek.rotary import rotary_tables
from baton.models.deepseek_v41 import cache_layout
from baton.models.deepseek_v41.attention import Attention
from baton.models.deepseek_v41.config import parse_config
from baton.models.layers.token_split import TokenSplit
from baton.models.loading.weights import Checkpoint
from tests.support.direct import DirectRunner
from tests.support.matrices import V41_FORMAT

TINY = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"
CONFIG = parse_config(json.loads((TINY / "config.json").read_text()))
TRACE = {
    name.removeprefix("trace/exact/layers."): tensor
    for name, tensor in load_file(TINY / "expected.safetensors").items()
    if name.startswith("trace/exact/layers.")
}
LENGTH = 49


def source_on(device, **settings):
    weights = Checkpoint(TINY, device, lambda share: None)
    return ModelSource(TINY, V41_FORMAT, weights, ModelConfig(**settings), device, torch.float32)


class Sublayers:
    """A model whose token i is position i of the trace. It returns each layer's output and selection."""

    def __init__(self, device, layers):
        source = source_on(device, kv_cache="unrounded")
        self.cache_spec = cache_layout.cache_spec(CONFIG, source)
        tables = rotary_tables(CONFIG, source)
        self.attentions = {layer: Attention(CONFIG, source, layer, tables) for layer in layers}
        self.inputs = {}
        for layer in layers:
            mixed = (TRACE[f"{layer - 1}.next_pre"][..., None] * TRACE[f"{layer - 1}.stream"]).sum(1).to(device)
            gain = source.weights.read(f"layers.{layer}.attn_norm.weight", (CONFIG.hidden_size,), torch.float32)
            self.inputs[layer] = rms_norm_torch(mixed, gain, CONFIG.rms_norm_eps)

    def forward(self, batch, cache):
        state, results = AttentionState(), {}
        for layer, attention in self.attentions.items():
            x = self.inputs[layer][batch.tokens]
            attention.write_history(x, TokenSplit(batch), cache)
            results[layer] = attention(Input(x), batch, cache, state).cpu(), state.selection.rows.cpu()
        return results


def assert_matches_trace(results, positions):
    for layer, (output, selected) in results.items():
        torch.testing.assert_close(output, TRACE[f"{layer}.attn_out"][positions], atol=2e-5, rtol=0)
        if layer in CONFIG.index_source_layer_ids:
            expected = TRACE[f"{layer}.selected"][positions]
            assert selected.sort().values.tolist() == expected.sort().values.tolist()


def test_ragged_steps_match_the_reference(device):
    runner = DirectRunner(Sublayers(device, (2, 3, 6, 7, 8, 9, 10, 11)), device)
    for sizes in ((49, 1, 7), (0, 6, 26), (0, 1, 1), (0, 35, 6), (0, 6, 9)):
        spans = {seq: range(runner.lengths[seq], runner.lengths[seq] + size) for seq, size in enumerate(sizes) if size}
        assert_matches_trace(runner.step(spans), [position for span in spans.values() for position in span])


def test_triton_kernels_continue_from_the_reference_cache(device, request, monkeypatch):
    runner = DirectRunner(Sublayers(device, (2, 6, 8)), device)
    runner.step({0: range(45), 1: range(2)})
    request.getfixturevalue("triton_path")
    assert_matches_trace(runner.step({0: [45, 46, 47], 1: [2]}), [45, 46, 47, 2])
    monkeypatch.delattr(triton_kernel, "_run_logits_kernel")  # too slow for steps that decode or verify
    assert_matches_trace(runner.step({0: [48], 1: [3, 4]}, speculative=True), [48, 3, 4])


def test_scoring_in_tiles_changes_nothing(device, monkeypatch):
    monkeypatch.setattr(selection, "SCORES_AT_ONCE", 1)
    runner = DirectRunner(Sublayers(device, (6, 8)), device)
    assert_matches_trace(runner.step({0: range(9), 1: range(LENGTH)}), [*range(9), *range(LENGTH)])


@pytest.mark.parametrize(("layer", "obeys_floor"), [(2, False), (6, True)])
def test_only_decoder_windows_stop_at_the_replay_floor(device, layer, obeys_floor):
    runner = DirectRunner(Sublayers(device, (layer,)), device)
    runner.step({0: range(20)})
    runner.floors[0] = 20
    output, _ = runner.step({0: range(20, LENGTH)})[layer]
    changed = (output - TRACE[f"{layer}.attn_out"][20:]).abs().amax(1) > 2e-5
    assert changed.tolist() == [obeys_floor and age < CONFIG.sliding_window - 1 for age in range(LENGTH - 20)]


def test_released_sizes_give_the_published_bytes():
    released = msgspec.structs.replace(
        CONFIG,
        num_hidden_layers=40,
        head_dim=512,
        index_head_dim=128,
        sliding_window=128,
        compress_ratios=(0,) * 2 + (2,) * 18 + (1,) * 20,
        kv_source_layer_ids=(2, 8, 14, 20),
    )
    spec = cache_layout.cache_spec(released, source_on(torch.device("cpu")))
    token_bytes = {group.name: spec.block_bytes(group) / spec.block_tokens for group in spec.groups}
    assert token_bytes == {
        "history": 890,
        "encoder_window": 20 * 528 + 4,
        "decoder_window": 20 * 528,
        "compressor": 12288 / 2,
    }
    assert (spec.block_tokens, spec.replay_tail) == (128, 128)
    assert [group.name for group in spec.groups if group.private] == ["decoder_window"]


def test_without_replay_every_group_is_shared():
    spec = cache_layout.cache_spec(CONFIG, source_on(torch.device("cpu"), decoder_replay=False, block_tokens=8))
    assert (spec.block_tokens, spec.replay_tail) == (8, 0)
    assert not any(group.private for group in spec.groups)


def test_a_width_that_the_kernels_cannot_take_is_named():
    source = source_on(torch.device("cpu"))
    with pytest.raises(CheckpointError, match=r"config\.json: head_dim"):
        Attention(msgspec.structs.replace(CONFIG, head_dim=96), source, 0, rotary_tables(CONFIG, source))
