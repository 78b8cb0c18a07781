"""The V4 slice: DeepSeek-V4-Flash with MTP at released widths and depth, with few enough experts for 13 GB of weights.

`python -m benchmarks.v4_slice FOLDER` writes its config.json. Serve the folder with `--set model.weights=random`.
"""

from typing import Any

from baton.models.deepseek_v4.config import INDEXED_RATIO, parse_config
from benchmarks.slices import FP8_IN_TILES_OF_128, evenly_visited, stream_layer_bytes, write_from_command_line

_FP8_ROW, _FP4_KEY = 584, 68


def slice_config(experts: int = 7) -> dict[str, Any]:
    """With 256 experts this is the released model."""
    return {
        "model_type": "deepseek_v4",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "quantization_config": dict(FP8_IN_TILES_OF_128),
        "expert_dtype": "fp4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-6,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "sliding_window": 128,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "moe_intermediate_size": 2048,
        "n_routed_experts": experts,
        "num_experts_per_tok": 6,
        "num_hash_layers": 3,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "num_nextn_predict_layers": 1,
    }


def decode_step_bytes(batch: int, context: int = 8192) -> float:
    """What a step without drafts must read, under uniform routing and with the default row formats."""
    config = parse_config(slice_config())
    hidden, width, rank = config.hidden_size, config.head_dim, config.q_lora_rank
    visited = evenly_visited(config.n_routed_experts, config.num_experts_per_tok, batch)
    weights = stream_layer_bytes(config, visited)
    total = 2.0 * config.vocab_size * hidden
    for ratio in config.compress_ratios[: config.num_hidden_layers]:
        total += weights + batch * config.sliding_window * _FP8_ROW
        if ratio == INDEXED_RATIO:
            inputs = 4 * (width + config.index_head_dim)
            total += 2 * hidden * (inputs + config.index_n_heads) + rank * config.index_n_heads * config.index_head_dim
            total += batch * (4 * inputs + context // ratio * _FP4_KEY + config.index_topk * _FP8_ROW)
        elif ratio:
            total += 2 * hidden * 2 * width + batch * (4 * 2 * width + context // ratio * _FP8_ROW)
    return total


DECODE_STEP_BYTES = {batch: decode_step_bytes(batch) for batch in (1, 64)}  # at 8k context


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
