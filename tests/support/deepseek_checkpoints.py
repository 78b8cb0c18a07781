"""Tiny random checkpoints of DeepSeek-V4, V3.2, V3 and GLM-5 under the released names.

Logits have about unit spread. With `quantised=False`, a checkpoint holds the same numbers as floats.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from baton.kernels.kv_cache.row_formats import FP4_E8M0, dequantise, quantise
from tests.support.dense_checkpoints import TOKENIZER_FOLDER

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMMON = {
    "vocab_size": 512,
    "eos_token_id": 1,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "index_n_heads": 32,  # with fewer, scores tie at zero
    "index_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "num_nextn_predict_layers": 1,
}
YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
V4 = COMMON | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
    "index_topk": 8,
    "sliding_window": 32,
    "swiglu_limit": 2.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 4096,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN | {"factor": 16, "original_max_position_embeddings": 256},
}
V32 = COMMON | {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 2.5,
    "index_topk": 32,
    "max_position_embeddings": 2560,
    "rope_scaling": YARN | {"factor": 40, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0},
}
GLM5 = {  # as it differs from V3.2
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "full", "shared"],
    "index_share_for_mtp_iteration": True,
    "head_dim": 96,
    "qk_nope_head_dim": 96,
    "v_head_dim": 64,
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-2,  # the latents' norms must not use it
    "rope_scaling": None,
}
# One layer of each kind, for the contract test.
SMALLEST_V4 = {
    "num_hidden_layers": 2,
    "compress_ratios": [4, 32, 0],
    "num_attention_heads": 2,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "index_head_dim": 32,
    "index_topk": 4,
    "sliding_window": 16,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "hc_sinkhorn_iters": 2,
}
SMALLEST_V32 = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "kv_lora_rank": 32,
    "index_head_dim": 32,
    "index_topk": 16,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 1,
}
SMALLEST_GLM5 = SMALLEST_V32 | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "n_group": 1}


def write_v4(folder, quantised=True, **overrides):
    config = V4 | overrides
    tensors, hidden, vocabulary = _V4Tensors(config, quantised), config["hidden_size"], config["vocab_size"]
    tensors.draw("embed.weight", vocabulary, hidden, std=1)
    tensors.draw("head.weight", vocabulary, hidden)
    tensors.head("")
    for layer in range(config["num_hidden_layers"]):
        tensors.layer(f"layers.{layer}", config["compress_ratios"][layer], hashed=layer < config["num_hash_layers"])
    tensors.layer("mtp.0", 0, hashed=False)
    tensors.head("mtp.0.")
    for side in "eh":
        tensors.norm(f"mtp.0.{side}norm", hidden)
        tensors.fp8(f"mtp.0.{side}_proj", hidden, hidden)
    if quantised:
        config |= {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}, "expert_dtype": "fp4"}
    return save(folder, config, tensors)


def write_v32(folder, quantised=True, **overrides):
    """V3.2's scales are powers of two, and V3's and GLM-5's are not."""
    config = V32 | overrides
    tensors, hidden, vocabulary = V32Tensors(config, quantised), config["hidden_size"], config["vocab_size"]
    tensors.draw("model.embed_tokens.weight", vocabulary, hidden, std=1)
    tensors.draw("lm_head.weight", vocabulary, hidden)
    tensors.norm("model.norm", hidden)
    for layer in range(config["num_hidden_layers"] + 1):
        shared = (
            "indexer_types" in config
            and layer < config["num_hidden_layers"]
            and config["indexer_types"][layer] != "full"
        )
        indexed = config["model_type"] != "deepseek_v3" and not shared
        tensors.layer(f"model.layers.{layer}", layer < config["first_k_dense_replace"], indexed)
    mtp = f"model.layers.{config['num_hidden_layers']}"
    tensors.mtp_ends(mtp)
    tensors[f"{mtp}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{mtp}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    return save(folder, config | ({"quantization_config": FP8} if quantised else {}), tensors)


def write_glm5(folder, quantised=True, **overrides):
    return write_v32(folder, quantised, **GLM5 | overrides)


def save(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER_FOLDER / name, folder / name)
    return folder


class _Tensors(dict):
    def __init__(self, config, quantised):
        self.config, self.hidden, self.quantised = config, config["hidden_size"], quantised
        self.generator = torch.Generator().manual_seed(0)

    def draw(self, name, *shape, std=None, mean=0):
        std = std or (shape[1] ** -0.5 if len(shape) == 2 else 0.5)
        self[name] = mean + std * torch.randn(shape, generator=self.generator)
        return self[name]

    def norm(self, name, width):
        self.draw(f"{name}.weight", width, std=0.2, mean=1)

    def fp8(self, name, rows, columns):
        """Scales differ from tile to tile."""
        kind = self.config["model_type"]
        exponents = 4 * torch.rand(-(-rows // 128), -(-columns // 128), generator=self.generator) - 9
        tiles = 2 ** (exponents if kind.startswith("glm") or kind == "deepseek_v3" else exponents.round())
        scales = tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        codes = (self.draw(f"{name}.weight", rows, columns) / scales).to(torch.float8_e4m3fn)
        self[f"{name}.weight"] = codes if self.quantised else codes.float() * scales
        if self.quantised and kind == "deepseek_v4":
            self[f"{name}.scale"] = tiles.to(torch.float8_e8m0fnu)
        elif self.quantised:
            self[f"{name}.weight_scale_inv"] = tiles

    def mhc(self, name, gates, scales):
        self.draw(f"{name}_fn", gates, 4 * self.hidden)
        self.draw(f"{name}_base", gates)
        self.draw(f"{name}_scale", scales)

    def index_queries(self, prefix):
        heads = self.config["index_n_heads"]
        self.fp8(f"{prefix}.wq_b", heads * self.config["index_head_dim"], self.config["q_lora_rank"])
        self.draw(f"{prefix}.weights_proj.weight", heads, self.hidden)

    def swiglu(self, prefix, names, inner, matrix):
        for name, shape in zip(names, [(inner, self.hidden)] * 2 + [(self.hidden, inner)], strict=True):
            matrix(f"{prefix}.{name}", *shape)

    def mixture(self, prefix, names, routed):
        experts, inner = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        self.draw(f"{prefix}.gate.weight", experts, self.hidden)
        self.swiglu(f"{prefix}.shared_experts", names, inner * self.config.get("n_shared_experts", 1), self.fp8)
        for expert in range(experts):
            self.swiglu(f"{prefix}.experts.{expert}", names, inner, routed)


class _V4Tensors(_Tensors):
    def fp4(self, name, rows, columns):
        pairs, scales = quantise(self.draw(f"{name}.weight", rows, columns), FP4_E8M0)
        self[f"{name}.weight"] = pairs.view(torch.int8) if self.quantised else dequantise(pairs, scales, FP4_E8M0)
        if self.quantised:
            self[f"{name}.scale"] = scales.view(torch.float8_e8m0fnu)

    def head(self, prefix):
        self.mhc(f"{prefix}hc_head", 4, 1)
        self.norm(f"{prefix}norm", self.hidden)

    def compressor(self, prefix, ratio, width):
        both = 2 * width if ratio == 4 else width
        self.draw(f"{prefix}.wkv.weight", both, self.hidden)
        self.draw(f"{prefix}.wgate.weight", both, self.hidden)
        self.draw(f"{prefix}.ape", ratio, both, std=0.5)
        self.norm(f"{prefix}.norm", width)

    def layer(self, prefix, ratio, hashed):
        config, hidden, attention = self.config, self.hidden, f"{prefix}.attn"
        heads, width, rank = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        mixed, experts = config["o_groups"] * config["o_lora_rank"], config["n_routed_experts"]
        for sublayer in ("attn", "ffn"):
            self.mhc(f"{prefix}.hc_{sublayer}", 24, 3)
            self.norm(f"{prefix}.{sublayer}_norm", hidden)
        self.fp8(f"{attention}.wq_a", rank, hidden)
        self.fp8(f"{attention}.wq_b", heads * width, rank)
        self.fp8(f"{attention}.wkv", width, hidden)
        self.fp8(f"{attention}.wo_a", mixed, heads * width // config["o_groups"])
        self.fp8(f"{attention}.wo_b", hidden, mixed)
        self.norm(f"{attention}.q_norm", rank)
        self.norm(f"{attention}.kv_norm", width)
        self.draw(f"{attention}.attn_sink", heads)
        if ratio:
            self.compressor(f"{attention}.compressor", ratio, width)
        if ratio == 4:
            self.compressor(f"{attention}.indexer.compressor", ratio, config["index_head_dim"])
            self.index_queries(f"{attention}.indexer")
        self.mixture(f"{prefix}.ffn", ("w1", "w3", "w2"), self.fp4)
        if hashed:
            preferences = torch.rand(config["vocab_size"], experts, generator=self.generator)
            self[f"{prefix}.ffn.gate.tid2eid"] = preferences.topk(config["num_experts_per_tok"]).indices
        else:
            self.draw(f"{prefix}.ffn.gate.bias", experts, std=0.1)


class V32Tensors(_Tensors):
    def layer(self, prefix, dense, indexed):
        self.norm(f"{prefix}.input_layernorm", self.hidden)
        self.norm(f"{prefix}.post_attention_layernorm", self.hidden)
        self.attention(f"{prefix}.self_attn", indexed)
        self.mlp(prefix, dense)

    def attention(self, attention, indexed):
        config, hidden = self.config, self.hidden
        heads, rank, width = config["num_attention_heads"], config["q_lora_rank"], config["kv_lora_rank"]
        unrotated, rotated, values = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        self.fp8(f"{attention}.q_a_proj", rank, hidden)
        self.fp8(f"{attention}.q_b_proj", heads * (unrotated + rotated), rank)
        self.fp8(f"{attention}.kv_a_proj_with_mqa", width + rotated, hidden)
        self.fp8(f"{attention}.kv_b_proj", heads * (unrotated + values), width)
        self.fp8(f"{attention}.o_proj", hidden, heads * values)
        self.norm(f"{attention}.q_a_layernorm", rank)
        self.norm(f"{attention}.kv_a_layernorm", width)
        if indexed:
            self.index_queries(f"{attention}.indexer")
            self.fp8(f"{attention}.indexer.wk", config["index_head_dim"], hidden)
            self.norm(f"{attention}.indexer.k_norm", config["index_head_dim"])
            self.draw(f"{attention}.indexer.k_norm.bias", config["index_head_dim"])

    def mlp(self, prefix, dense):
        config, names = self.config, ("gate_proj", "up_proj", "down_proj")
        if dense:
            self.swiglu(f"{prefix}.mlp", names, config["intermediate_size"], self.fp8)
        else:
            self.mixture(f"{prefix}.mlp", names, self.fp8)
            self.draw(f"{prefix}.mlp.gate.e_score_correction_bias", config["n_routed_experts"], std=0.1)

    def mtp_ends(self, prefix):
        for name in ("enorm", "hnorm", "shared_head.norm"):
            self.norm(f"{prefix}.{name}", self.hidden)
        self.draw(f"{prefix}.eh_proj.weight", self.hidden, 2 * self.hidden)
