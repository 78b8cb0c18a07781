"""Tiny random checkpoints of the Gated DeltaNet hybrids, in each form that is released or that transformers saves."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.dense_checkpoints import TOKENIZER_FOLDER

COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
}
ROPE = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
DENSE = {"model_type": "qwen3_5_text", "intermediate_size": 256, "rope_parameters": ROPE}
MOE = {"model_type": "qwen3_5_moe_text", **EXPERTS, "rope_parameters": ROPE}
NEXT = {"model_type": "qwen3_next", **EXPERTS, "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
BY_TYPE = {"qwen3_5": DENSE, "qwen3_5_text": DENSE, "qwen3_5_moe": MOE, "qwen3_5_moe_text": MOE, "qwen3_next": NEXT}
SMALLEST = {  # one layer of each kind
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_experts": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 128}


def write_hybrid(folder, model_type, mtp=True, **overrides):
    """Save a checkpoint whose logits have about unit spread. `overrides` edit the language model's config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = text = {**COMMON, **BY_TYPE[model_type], **overrides}
    released = model_type != text["model_type"]
    tensors = _Tensors(text, "model.language_model" if released else "model", fused=released, mtp=mtp)
    if released:
        tied = text.get("tie_word_embeddings", False)
        config = {"model_type": model_type, "text_config": text, "vision_config": VISION, "tie_word_embeddings": tied}
        tensors["model.visual.patch_embed.proj.bias"] = torch.zeros(16)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER_FOLDER / name, folder / name)
    return folder


class _Tensors(dict):
    def __init__(self, config, root, fused, mtp):
        self.config, self.hidden, self.generator = config, config["hidden_size"], torch.Generator().manual_seed(0)
        tied = config.get("tie_word_embeddings")
        self.draw(
            f"{root}.embed_tokens.weight", config["vocab_size"], self.hidden, std=self.hidden**-0.5 if tied else 1
        )
        for index in range(config["num_hidden_layers"]):
            sparse = (
                index not in config.get("mlp_only_layers", ())
                and (index + 1) % config.get("decoder_sparse_step", 1) == 0
            )
            full = (index + 1) % config["full_attention_interval"] == 0
            self.layer(f"{root}.layers.{index}", full, sparse, fused)
        self.norm(f"{root}.norm", self.hidden)
        if not tied:
            self.linear("lm_head", config["vocab_size"], self.hidden)
        if mtp:
            self.layer("mtp.layers.0", full=True, sparse=True, fused=False)
            self.linear("mtp.fc", self.hidden, 2 * self.hidden)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
                self.norm(f"mtp.{name}", self.hidden)

    def draw(self, name, *shape, std, mean=0):
        self[name] = mean + torch.randn(shape, generator=self.generator) * std

    def linear(self, name, outputs, inputs):
        self.draw(f"{name}.weight", outputs, inputs, std=inputs**-0.5)

    def norm(self, name, size, mean=0):
        self.draw(f"{name}.weight", size, std=0.2, mean=mean)

    def layer(self, name, full, sparse, fused):
        self.norm(f"{name}.input_layernorm", self.hidden)
        self.norm(f"{name}.post_attention_layernorm", self.hidden)
        if full:
            self.attention(f"{name}.self_attn")
        else:
            self.linear_attention(f"{name}.linear_attn")
        if sparse and "num_experts" in self.config:
            self.mixture(f"{name}.mlp", fused)
        else:
            self.mlp(f"{name}.mlp", self.config["intermediate_size"])

    def attention(self, name):
        heads, kv_heads, width = (
            self.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
        )
        for part, count in (("q", 2 * heads), ("k", kv_heads), ("v", kv_heads)):
            self.linear(f"{name}.{part}_proj", count * width, self.hidden)
        self.linear(f"{name}.o_proj", self.hidden, heads * width)
        self.norm(f"{name}.q_norm", width)
        self.norm(f"{name}.k_norm", width)

    def linear_attention(self, name):
        config, heads = self.config, self.config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
        if config["model_type"] == "qwen3_next":
            widths = {"qkvz": channels + values, "ba": 2 * heads}
        for part, width in widths.items():
            self.linear(f"{name}.in_proj_{part}", width, self.hidden)
        self.draw(f"{name}.conv1d.weight", channels, 1, config["linear_conv_kernel_dim"], std=0.5)
        self.draw(f"{name}.dt_bias", heads, std=0.5)
        self[f"{name}.A_log"] = -4 * torch.rand(heads, generator=self.generator)
        self.norm(f"{name}.norm", config["linear_value_head_dim"], mean=1)
        self.linear(f"{name}.out_proj", self.hidden, values)

    def mixture(self, name, fused):
        count, inner = self.config["num_experts"], self.config["moe_intermediate_size"]
        self.linear(f"{name}.gate", count, self.hidden)
        self.linear(f"{name}.shared_expert_gate", 1, self.hidden)
        self.mlp(f"{name}.shared_expert", self.config["shared_expert_intermediate_size"])
        if fused:
            self.draw(f"{name}.experts.gate_up_proj", count, 2 * inner, self.hidden, std=self.hidden**-0.5)
            self.draw(f"{name}.experts.down_proj", count, self.hidden, inner, std=inner**-0.5)
        else:
            for expert in range(count):
                self.mlp(f"{name}.experts.{expert}", inner)

    def mlp(self, name, inner):
        self.linear(f"{name}.gate_proj", inner, self.hidden)
        self.linear(f"{name}.up_proj", inner, self.hidden)
        self.linear(f"{name}.down_proj", self.hidden, inner)
