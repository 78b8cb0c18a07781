"""Tiny random checkpoints of the dense decoder, with and without experts, in the format that transformers saves."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

TOKENIZER_FOLDER = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"
COMMON = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
BY_TYPE = {
    "llama": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
    "gpt_oss": {
        "head_dim": 32,
        "attention_bias": True,
        "sliding_window": 21,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
}


def write_dense(folder, model_type, seed=0, **overrides):
    """Save a checkpoint whose logits have about unit spread. `overrides` edit config.json; None drops a key."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": model_type, **COMMON, **BY_TYPE[model_type], **overrides}
    config = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_draw_tensors(config, seed), folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER_FOLDER / name, folder / name)
    return folder


def _draw_tensors(config, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) * inputs**-0.5
        if bias:
            tensors[f"{name}.bias"] = torch.randn(outputs, generator=generator) * 0.2

    def norm(name, size):
        tensors[f"{name}.weight"] = 1 + torch.randn(size, generator=generator) * 0.2

    def mlp(name, inner):
        linear(f"{name}.gate_proj", inner, hidden, mlp_bias)
        linear(f"{name}.up_proj", inner, hidden, mlp_bias)
        linear(f"{name}.down_proj", hidden, inner, mlp_bias)

    def gpt_oss_experts(name, count):
        linear(f"{name}.router", count, hidden, bias=True)
        for matrix, inputs, outputs in (("gate_up_proj", hidden, 2 * inner), ("down_proj", inner, hidden)):
            tensors[f"{name}.experts.{matrix}"] = (
                torch.randn(count, inputs, outputs, generator=generator) * inputs**-0.5
            )
            tensors[f"{name}.experts.{matrix}_bias"] = torch.randn(count, outputs, generator=generator) * 0.2

    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    kv_heads = config.get("num_key_value_heads", heads)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            linear(f"{layer}.self_attn.{name}_proj", count * head_dim, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, attention_bias)
        if config["model_type"].startswith("qwen3"):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        sparse = index not in config.get("mlp_only_layers", ()) and not (index + 1) % config.get(
            "decoder_sparse_step", 1
        )
        if config["model_type"] == "gpt_oss":
            tensors[f"{layer}.self_attn.sinks"] = torch.randn(heads, generator=generator) * 2
            gpt_oss_experts(f"{layer}.mlp", config["num_local_experts"])
        elif sparse and config.get("num_experts"):
            linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", inner)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    return tensors


def edit_config(folder, **keys):
    """None drops a key."""
    config = json.loads((folder / "config.json").read_text()) | keys
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
