"""The Gated DeltaNet hybrids against transformers, in float32."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import SpeculationConfig
from baton.errors import CheckpointError
from tests.support.direct import DirectRunner
from tests.support.hybrid_checkpoints import BY_TYPE, write_hybrid
from tests.support.hybrid_models import Oracle, load, prompt

MIXED = [[33, 1, 0], [1, 1, 140], [14, 30, 1], [1, 1, 1], [0, 17, 2]]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
VARIANTS = {
    "tied": ("qwen3_5", {"tie_word_embeddings": True}),
    "wide shared expert": ("qwen3_5_moe", {"shared_expert_intermediate_size": 160}),
    "raw expert weights": ("qwen3_next", {"norm_topk_prob": False}),
    "some plain layers": ("qwen3_next", {"decoder_sparse_step": 2, "mlp_only_layers": [1], "intermediate_size": 96}),
    "yarn": ("qwen3_next", {"rope_scaling": YARN, "full_attention_interval": 2}),
    "three heads a key": ("qwen3_next", {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 2}),
}


def assert_matches_transformers(folder, device, steps, tolerance=1e-4, **settings):
    """Each step gives the number of tokens that every sequence advances by."""
    prompts = [prompt(sum(sizes)) for sizes in zip(*steps, strict=True)]
    expected = [logits.to(device) for logits in map(Oracle(folder).logits, prompts)]
    runner = DirectRunner(load(folder, device, **settings), device)
    for sizes in steps:
        spans = {seq: slice(runner.lengths[seq], runner.lengths[seq] + size) for seq, size in enumerate(sizes) if size}
        actual = runner.step({seq: prompts[seq][span] for seq, span in spans.items()})
        wanted = torch.cat([expected[seq][span] for seq, span in spans.items()])
        torch.testing.assert_close(actual, wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("model_type", BY_TYPE)
def test_logits_match_transformers(tmp_path, device, model_type):
    assert_matches_transformers(write_hybrid(tmp_path, model_type), device, MIXED, block_tokens=16)


def test_default_blocks_match_transformers(tmp_path, device):
    assert_matches_transformers(write_hybrid(tmp_path, "qwen3_5"), device, [[255], [1], [1], [13]])


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant_matches_transformers(tmp_path, device, variant):
    model_type, overrides = VARIANTS[variant]
    assert_matches_transformers(write_hybrid(tmp_path, model_type, **overrides), device, [[40], [1]], block_tokens=16)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"state_dtype": "bfloat16"}, 0.05), ({"state_dtype": "float16"}, 0.01), ({"dtype": "bfloat16"}, 0.3)],
    ids=["bfloat16 state", "float16 state", "bfloat16"],
)
def test_half_precision_stays_near_float32(tmp_path, device, settings, tolerance):
    steps = [[20, 1], [1, 8], *[[1, 1]] * 4]
    assert_matches_transformers(write_hybrid(tmp_path, "qwen3_5"), device, steps, tolerance, **settings)


def test_snapshots_hold_only_what_the_settings_need(tmp_path, device):
    def snapshot(folder, method):
        model = load(folder, device, SpeculationConfig(method=method), state_dtype="bfloat16")
        fields = {field.name: field for field in model.cache_spec.groups[1].fields}
        assert (fields["state.0"].shape, fields["state.0"].dtype) == ((4, 32, 64), "bfloat16")
        return fields["inputs.0"].shape[0], [name for name in fields if not name[-1].isdigit()], bool(model.drafter)

    folder = write_hybrid(tmp_path / "mtp", "qwen3_5")
    assert snapshot(folder, "auto") == (6, ["mtp.hidden", "reached"], True)
    assert snapshot(folder, "ngram") == (7, ["reached"], False)
    assert snapshot(folder, "none") == snapshot(write_hybrid(tmp_path, "qwen3_5", mtp=False), "auto") == (3, [], False)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types must have 4"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"full_attention_interval": 5}, "both linear_attention and full_attention"),
        ({"linear_key_head_dim": 48}, "linear_key_head_dim"),
        ({"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"num_experts": None}, "intermediate_size"),
        ({"rope_parameters": {"partial_rotary_factor": 0.05}}, "partial_rotary_factor"),
        ({"moe_intermediate_size": 32}, r"layers\.0\.mlp\.experts\.gate_up_proj has shape \[8, 128, 128\]"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(tmp_path, device, changes, named):
    path = write_hybrid(tmp_path, "qwen3_5_moe") / "config.json"
    config = json.loads(path.read_text())
    config["text_config"] |= changes
    path.write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path, device)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("model.language_model.layers.1.linear_attn.A_log", None, "is missing"),
        ("model.language_model.layers.2.mlp.experts.gate_up_proj", None, "is missing"),
        ("mtp.fc.weight", None, "is missing"),
        ("mtp.layers.1.input_layernorm.weight", torch.ones(128), "has no place"),
        ("model.language_model.layers.0.linear_attn.conv1d.bias", torch.ones(384), "has no place"),
        ("model.language_model.layers.0.linear_attn.conv1d.weight", torch.ones(384, 4), "has shape"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, device, name, tensor, fault):
    path = write_hybrid(tmp_path, "qwen3_5_moe") / "model.safetensors"
    tensors = load_file(path) | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(CheckpointError, match=f"tensor {name} {fault}"):
        load(tmp_path, device, SpeculationConfig())


def test_random_weights_give_logits_of_unit_spread(tmp_path, device):
    (write_hybrid(tmp_path, "qwen3_5_moe", mtp_num_hidden_layers=1) / "model.safetensors").unlink()
    runner = DirectRunner(load(tmp_path, device, SpeculationConfig(), weights="random"), device)
    assert 0.8 < runner.step({0: random.Random(0).choices(range(512), k=40)}).std() < 1.25
    assert 0.8 < runner.draft({0: 5})[1].std() < 1.25
