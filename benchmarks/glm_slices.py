"""GLM-5.2 and GLM-5.3-Flash in FP8 at released widths, with few enough layers and experts for one GPU.

`python -m benchmarks.glm_slices NAME FOLDER` writes a config.json. Serve the folder with `--set model.weights=random`.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.slices import write_config

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {
    "eos_token_id": 154820,
    "vocab_size": 154880,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
    "index_share_for_mtp_iteration": True,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def glm5_config(layers: int = 14, experts: int = 32) -> dict[str, Any]:
    """With 78 and 256 this is the released model."""
    return _COMMON | {
        "model_type": "glm_moe_dsa",
        "quantization_config": _FP8,
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "hidden_size": 6144,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "rope_theta": 8000000,
        "index_topk_freq": 4,
        "index_skip_topk_offset": 3,
    }


def glm5_next_config(layers: int = 16, experts: int = 36) -> dict[str, Any]:
    """With 45 and 288 this is the released text model."""
    linear = [f"model.language_model.layers.{layer}.self_attn" for layer in range(layers) if layer % 4 != 3]
    return _COMMON | {
        "model_type": "glm5_next_text",
        "quantization_config": _FP8 | {"modules_to_not_convert": [*linear, "*.indexer", "*.kv_b_proj"]},
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "hidden_size": 4096,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "index_kpool": 4,
    }


SLICES = {"glm-5": glm5_config, "glm-5-next": glm5_next_config}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SLICES)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_config(arguments.folder, SLICES[arguments.name]())
