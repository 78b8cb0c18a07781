"""The V3.2 slice: DeepSeek-V3.2 with MTP at released widths, with few enough layers and experts for 14 GB of weights.

`python -m benchmarks.v32_slice FOLDER` writes its config.json. Serve the folder with `--set model.weights=random`.
"""

from typing import Any

from baton.models.deepseek_v32.config import parse_config
from benchmarks.slices import FP8_IN_TILES_OF_128, evenly_visited, write_from_command_line

_FP8_ROW, _FP8_KEY = 656, 132


def slice_config(layers: int = 11, experts: int = 16) -> dict[str, Any]:
    """With 61 and 256 this is the released model."""
    return {
        "model_type": "deepseek_v32",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "quantization_config": dict(FP8_IN_TILES_OF_128),
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_hidden_layers": layers,
        "max_position_embeddings": 163840,
        "rms_norm_eps": 1e-6,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0},
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
        "first_k_dense_replace": 3,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": experts,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }


def decode_step_bytes(batch: int, context: int = 8192) -> float:
    """What a step without drafts must read, under uniform routing and with the default row formats."""
    config = parse_config(slice_config())
    hidden, rank, width, heads = config.hidden_size, config.q_lora_rank, config.kv_lora_rank, config.num_attention_heads
    unrotated, rotated, values = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    attention = hidden * (rank + width + rotated + heads * values)
    attention += heads * (rank * (unrotated + rotated) + width * (unrotated + values))
    indexer = config.index_head_dim * (hidden + rank * config.index_n_heads) + 2 * hidden * config.index_n_heads
    cache = batch * (context * _FP8_KEY + min(context, config.index_topk) * _FP8_ROW)
    experts, layers, dense = config.n_routed_experts, config.num_hidden_layers, config.first_k_dense_replace
    visited = evenly_visited(experts, config.num_experts_per_tok, batch)
    mixture = 2 * experts + 3 * (1 + visited) * config.moe_intermediate_size
    rows = dense * 3 * config.intermediate_size + (layers - dense) * mixture + 2 * config.vocab_size
    return layers * (attention + indexer + cache) + rows * hidden


DECODE_STEP_BYTES = {batch: decode_step_bytes(batch) for batch in (1, 64)}  # at 8k context


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
