"""The dense decoder, with and without experts, against transformers, in float32."""

import json
import random

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.config.schema import ModelConfig
from baton.errors import CheckpointError
from baton.hub import model_folder
from baton.models.registry import load_model
from tests.support.dense_checkpoints import write_dense
from tests.support.direct import DirectRunner

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TYPES = ["llama", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"]
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
TRAINED = {"original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 16.0, **TRAINED}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "own head_dim": ("llama", {"head_dim": 24}),
    "no grouping": ("llama", {"num_key_value_heads": None}),
    "window on no layer": ("qwen2", {**WINDOW, "max_window_layers": 2}),
    "window on one layer": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "window by layer types": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "window on every layer": ("qwen3_moe", WINDOW),
    "unnormalised experts": ("qwen3_moe", {"norm_topk_prob": None, "head_dim": None}),
    "a layer without experts": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "experts in every second layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "gpt-oss defaults": ("gpt_oss", dict.fromkeys(["rope_scaling", "rope_theta", "swiglu_limit", "rms_norm_eps"])),
    "gpt-oss otherwise": ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"], "swiglu_alpha": 1.0}),
    "window switched off": ("qwen2", {"sliding_window": 8, "max_window_layers": 0}),
    "no theta": ("llama", {"rope_theta": None}),
    "integer theta": ("llama", {"rope_theta": 500}),
    "new default": ("qwen3", {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "old linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "new linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "old llama3": ("llama", {"rope_scaling": LLAMA3}),
    "new llama3": ("llama", {"rope_theta": None, "rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "old yarn": ("qwen2", {"rope_scaling": YARN}),
    "new yarn": ("qwen3", {"rope_theta": None, "rope_parameters": {**YARN, "rope_theta": 500.0}}),
    "yarn betas": ("qwen3", {"rope_scaling": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}}),
    "yarn mscale": ("qwen3", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5}}),
    "yarn amplitude": ("qwen3", {"rope_scaling": {**YARN, "attention_factor": 0.8}}),
}


def load(folder, device, **settings):
    return load_model(ModelConfig(name=str(folder), device=device.type, **{"dtype": "float32", **settings})).model


def prompt(length):
    return random.Random(length).choices(range(512), k=length)


def reference_logits(folder, prompts):
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if (config := oracle.config).model_type == "gpt_oss":  # transformers 5.17 does not read these two keys
        for experts in (layer.mlp.experts for layer in oracle.model.layers):
            experts.alpha, experts.limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7)
    with torch.inference_mode():
        return [oracle(torch.tensor([tokens])).logits[0] for tokens in prompts]


def run_in_chunks(model, device, prompts, steps):
    """Each step gives the number of tokens that every sequence advances by."""
    runner = DirectRunner(model, device)
    logits = [[] for _ in prompts]
    for sizes in steps:
        chunks = {seq: prompts[seq][runner.lengths[seq] :][:size] for seq, size in enumerate(sizes) if size}
        for seq, part in zip(chunks, runner.step(chunks).split([size for size in sizes if size]), strict=True):
            logits[seq].append(part.cpu())
    return [torch.cat(parts) for parts in logits]


def assert_matches_transformers(folder, device, steps, **settings):
    prompts = [prompt(sum(sizes)) for sizes in zip(*steps, strict=True)]
    actual = run_in_chunks(load(folder, device, **settings), device, prompts, steps)
    torch.testing.assert_close(actual, reference_logits(folder, prompts), atol=1e-4, rtol=0)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize(
    "steps",
    [[[150]], [[1], [14], [1], [1], [47], [65], [1]], [[33, 1, 0], [1, 1, 140], [1, 30, 1], [1, 1, 1], [0, 17, 2]]],
    ids=["whole", "chunks", "mixed"],
)
def test_logits_match_transformers(tmp_path, device, model_type, steps):
    assert_matches_transformers(write_dense(tmp_path, model_type), device, steps)


@pytest.mark.thorough_except("qwen2", "qwen3_moe", "gpt_oss")  # the others launch no kernel that these do not
@pytest.mark.parametrize("family", TYPES)
def test_triton_path_matches_transformers(tmp_path, device, triton_path, family):
    assert_matches_transformers(write_dense(tmp_path, family), device, [[17, 1], [1, 4], [1, 1]], block_tokens=8)


def test_prepacked_matrices_match_transformers(tmp_path, device, monkeypatch):
    monkeypatch.setattr("baton.kernels.gemm.onednn._LEAST_WEIGHTS", 0)
    assert_matches_transformers(write_dense(tmp_path, "qwen2"), device, [[30], [1]])


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant_matches_transformers(tmp_path, device, variant):
    model_type, overrides = VARIANTS[variant]
    assert_matches_transformers(write_dense(tmp_path, model_type, **overrides), device, [[70], [29], [1]])


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts_that_transformers_saved_again_still_match(tmp_path, device, model_type, stacked):
    model = AutoModelForCausalLM.from_pretrained(write_dense(tmp_path / "released", model_type))
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    assert_matches_transformers(tmp_path, device, [[30], [1]])


def test_redundant_tensors_and_null_keys_change_nothing(tmp_path, device):
    folder = write_dense(tmp_path, "llama", tie_word_embeddings=True)
    clean = DirectRunner(load(folder, device), device).step({0: prompt(20)})
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, {"head_dim": None, "rope_scaling": None, "quantization_config": None, "sliding_window": None})
    assert torch.equal(DirectRunner(load(folder, device), device).step({0: prompt(20)}), clean)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"layer_types": ["full_attention"]}, "layer_types must have 2"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling.*dynamic"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "rope_parameters.*low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 500.0}}}, "rope_parameters"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": -1}, "rope_theta"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 512}, "head_dim"),
        ({"num_hidden_layers": 1}, r"tensor model\.layers\.1\."),
        ({"intermediate_size": 128}, "gate_proj.weight has shape"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_refusal_names_the_cause(tmp_path, device, changes, named):
    edit_config(write_dense(tmp_path, "qwen2"), changes)
    with pytest.raises(CheckpointError, match=named):
        load(tmp_path, device)


def test_yarn_extends_the_length_limit(tmp_path, device):
    folder = write_dense(tmp_path, "qwen2", max_position_embeddings=256, rope_scaling=YARN)
    assert load(folder, device).max_length == 4096


@pytest.mark.parametrize("model_type", TYPES)
def test_random_weights_give_logits_of_unit_spread(tmp_path, device, model_type):
    (write_dense(tmp_path, model_type) / "model.safetensors").unlink()
    logits = DirectRunner(load(tmp_path, device, weights="random"), device).step({0: prompt(40)})
    assert 0.8 < logits.std() < 1.25


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.015)])
def test_half_precision_stays_near_float32(tmp_path, device, dtype, tolerance):
    folder, prompts = write_dense(tmp_path, "qwen3"), [prompt(41), prompt(9)]
    actual = run_in_chunks(load(folder, device, dtype=dtype), device, prompts, [[40, 1], [1, 8]])
    torch.testing.assert_close(actual, reference_logits(folder, prompts), atol=tolerance, rtol=0)


def test_smollm2_matches_transformers(device):
    if device.type == "cuda" and not try_to_load_from_cache(SMOLLM2, "model.safetensors"):
        pytest.skip("SmolLM2 is not downloaded, and GPU tests need no network")
    folder = model_folder(SMOLLM2, with_weights=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [
        "A relay team passes the baton three times, and the last runner carries it over the line. " * 2,
        "1 2 3 4 5",
    ]
    prompts = [tokenizer.encode(text) for text in texts]
    steps = [[19, 1], [1, len(prompts[1]) - 2], [len(prompts[0]) - 21, 0], [1, 1]]
    actual = run_in_chunks(load(folder, device), device, prompts, steps)
    torch.testing.assert_close(actual, reference_logits(folder, prompts), atol=1e-4, rtol=0)
