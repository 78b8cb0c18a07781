"""The V4.1 slice: DeepSeek-V4.1-Flash at released widths and depth, with few enough experts to fit one GPU.

`python -m benchmarks.v41_slice FOLDER` writes its config.json. Serve the folder with `--set model.weights=random`.
"""

from pathlib import Path
from typing import Any

import torch

from baton.cache.spec import CacheSpec
from baton.config.schema import ModelConfig
from baton.models.base import ModelSource
from baton.models.deepseek_v41.cache_layout import cache_spec
from baton.models.deepseek_v41.config import parse_config
from baton.models.deepseek_v41.engram_hash import choose_primes
from baton.models.loading.weights import RandomWeights
from benchmarks.slices import evenly_visited, stream_layer_bytes, write_from_command_line

_WINDOW_ROW, _HISTORY_ROW, _KEY = 528, 288, 68


def slice_config(experts: int = 24, draft_experts: int = 8, engram_vocab_size: int = 100_000) -> dict[str, Any]:
    """With 384, 128 and 16,000,000 this is the released text model."""
    text_config = {
        "vocab_size": 129280,
        "hidden_size": 5120,
        "num_hidden_layers": 40,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-20,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "sliding_window": 128,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16,
            "beta_fast": 32,
            "beta_slow": 1,
            "original_max_position_embeddings": 65536,
        },
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 512,
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "moe_intermediate_size": 2304,
        "n_routed_experts": experts,
        "num_experts_per_tok": 6,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "engram_layer_ids": [1, 14],
        "engram_num_embeddings": [sum(primes) for primes in choose_primes(engram_vocab_size, layers=2, columns=24)],
        "engram_max_ngram_size": 4,
        "engram_vocab_size": engram_vocab_size,
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": 99092,
        "num_nextn_predict_layers": 3,
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": [37, 38, 39],
        "dspark_markov_rank": 256,
        "dspark_n_routed_experts": draft_experts,
        "dspark_num_experts_per_tok": 3,
    }
    return {
        "model_type": "deepseek_v41",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "quantization_config": {
            "quant_method": "fp8",
            "weight_block_size": [32, 32],
            "scale_fmt": "ue8m0",
            "expert_dtype": "fp4",
        },
        "text_config": text_config,
    }


def slice_cache_spec() -> CacheSpec:
    config, cpu = slice_config(), torch.device("cpu")
    source = ModelSource(Path(), config, RandomWeights(cpu), ModelConfig(), cpu, torch.bfloat16)
    return cache_spec(parse_config(config), source)


def decode_step_bytes(batch: int, visited: float | None = None, context: int = 8192) -> float:
    """What a step without drafts must read. By default, the experts `visited` in a layer follow from even routing."""
    config = parse_config(slice_config())
    hidden, width, rank = config.hidden_size, config.head_dim, config.q_lora_rank
    visited = visited or evenly_visited(config.n_routed_experts, config.num_experts_per_tok, batch)
    weights = stream_layer_bytes(config, visited)
    looked_up = (config.engram_max_ngram_size - 1) * config.engram_n_heads * config.engram_head_dim
    total = 2.0 * config.vocab_size * hidden + len(config.engram_layer_ids) * looked_up * (config.hc_mult + 1) * hidden
    for layer, ratio in enumerate(config.compress_ratios[: config.num_hidden_layers]):
        total += weights + batch * config.sliding_window * _WINDOW_ROW
        if ratio:
            total += batch * config.index_topk * _HISTORY_ROW
        if layer in config.kv_source_layer_ids:
            total += 2 * width * (ratio * hidden + config.index_head_dim)
        if layer in config.index_source_layer_ids:
            total += config.index_n_heads * (rank * config.index_head_dim + 2 * hidden)
            total += batch * (context // ratio) * _KEY
    return total


DECODE_STEP_BYTES = {batch: decode_step_bytes(batch) for batch in (1, 64)}  # at 8k context


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
