"""Tiny random checkpoints of GLM-5.3-Flash under the released names, with logits of about unit spread."""

import torch

from tests.support.deepseek_checkpoints import FP8, V32, V32Tensors, save

LINEAR, SPARSE = "linear_attention", "deepseek_sparse_attention"
TEXT = {key: value for key, value in V32.items() if not key.startswith("rope")} | {
    "model_type": "glm5_next_text",
    "pad_token_id": 2,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, SPARSE, LINEAR, SPARSE],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {"num_heads": 6, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "qk_rope_head_dim": 0,
    "v_head_dim": 64,
    "n_routed_experts": 9,
    "n_group": 1,
    "topk_group": 1,
    "index_kpool": 4,
    "index_share_for_mtp_iteration": True,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-3,
}
SMALLEST = {  # one layer of each kind
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, SPARSE],
    "mlp_layer_types": ["dense", "sparse"],
    "linear_attn_config": {"num_heads": 2, "head_dim": 16},
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "index_head_dim": 32,
    "index_topk": 8,
    "n_routed_experts": 3,
    "num_experts_per_tok": 1,
    "hc_sinkhorn_iters": 2,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 16}
ROOT = "model.language_model"


def write_glm5_next(folder, quantised=True, **overrides):
    """`overrides` edit the text model's config. With `quantised=False`, it holds the same numbers as floats."""
    text = TEXT | overrides
    tensors, hidden, layers = _Tensors(text, quantised), text["hidden_size"], text["num_hidden_layers"]
    tensors.draw(f"{ROOT}.embed_tokens.weight", text["vocab_size"], hidden, std=1)
    tensors.draw("lm_head.weight", text["vocab_size"], hidden)
    tensors.norm(f"{ROOT}.norm", hidden)
    for index, kind in enumerate([*text["layer_types"], SPARSE]):
        prefix, drafts = f"{ROOT}.layers.{index}", index == layers
        tensors.kind = kind
        indexed = drafts or text.get("indexer_types", ["full"] * layers)[index] == "full"
        tensors.layer(prefix, not drafts and text["mlp_layer_types"][index] == "dense", indexed)
        if drafts:
            tensors.mtp_ends(prefix)
        else:
            tensors.mhc(f"{prefix}.hc_attn", 24, 3)
            tensors.mhc(f"{prefix}.hc_ffn", 24, 3)
    tensors["model.visual.patch_embed.proj.bias"] = torch.zeros(16)
    config = {"model_type": "glm5_next", "text_config": text, "vision_config": VISION, "tie_word_embeddings": False}
    return save(folder, config | ({"quantization_config": FP8} if quantised else {}), tensors)


class _Tensors(V32Tensors):
    def fp8(self, name, rows, columns):
        if ".indexer." in name or name.endswith("kv_b_proj"):  # the release leaves these unquantised
            self.draw(f"{name}.weight", rows, columns)
        else:
            super().fp8(name, rows, columns)

    def attention(self, prefix, indexed):
        if self.kind == LINEAR:
            self.linear_attention(prefix)
            return
        super().attention(prefix, indexed)
        if indexed:
            name, width = f"{prefix}.indexer.index_kpool_compress", self.config["index_head_dim"]
            self.draw(f"{name}_gate", width, self.hidden)
            self.draw(f"{name}_ape", self.config["index_kpool"], width, std=0.5)

    def linear_attention(self, prefix):
        sizes = self.config["linear_attn_config"]
        heads, width = sizes["num_heads"], sizes["head_dim"]
        for name in "qkv":
            self.draw(f"{prefix}.{name}_proj.weight", heads * width, self.hidden)
            self.draw(f"{prefix}.{name}_conv1d.weight", heads * width, 1, sizes.get("short_conv_kernel_size", 4))
        for name in "fg":
            self.draw(f"{prefix}.{name}_a_proj.weight", width, self.hidden)
            self.draw(f"{prefix}.{name}_b_proj.weight", heads * width, width)
        self.draw(f"{prefix}.b_proj.weight", heads, self.hidden)
        self.draw(f"{prefix}.A_log", heads)
        self.draw(f"{prefix}.dt_bias", heads * width, mean=-3, std=2)
        self.norm(f"{prefix}.o_norm", width)
        self.draw(f"{prefix}.o_proj.weight", self.hidden, heads * width)
