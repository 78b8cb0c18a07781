"""The hybrid slice: Qwen3.5-35B-A3B at released widths and depth, with few enough experts for about 14 GB of weights.

`python -m benchmarks.hybrid_slice FOLDER` writes its config.json. Serve the folder with `--set model.weights=random`.
"""

from typing import Any

from baton.models.deltanet.config import read_config, text_section
from benchmarks.slices import evenly_visited, write_from_command_line


def slice_config(experts: int = 32) -> dict[str, Any]:
    """With 256 experts this is the released text model."""
    return {
        "model_type": "qwen3_5_moe_text",
        "eos_token_id": 248044,
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "max_position_embeddings": 262144,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25},
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "mtp_num_hidden_layers": 1,
    }


def decode_step_bytes(batch: int, context: int = 8192, state_bytes: int = 4) -> float:
    """What a step without drafts must read, under uniform routing. It also writes the recurrent state back."""
    config = read_config(text_section(slice_config()))
    heads, hidden, experts = config.heads, config.hidden_size, config.num_experts
    linear, full = (config.layer_types.count(kind) for kind in ("linear_attention", "full_attention"))
    values, taps = heads.value_count * heads.value_dim, config.linear_conv_kernel_dim
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    visited = evenly_visited(experts, config.num_experts_per_tok, batch)
    mixture = experts + 1 + 3 * (visited * config.moe_intermediate_size + config.shared_expert_intermediate_size)
    rows = linear * (heads.inputs + 2 * values) + full * (3 * queries + 2 * keys) + (linear + full) * mixture
    weights = 2 * ((rows + config.vocab_size) * hidden + linear * taps * heads.channels)
    snapshot = linear * (values * heads.key_dim * state_bytes + 2 * (taps - 1) * heads.channels)
    return weights + batch * (snapshot + full * context * 2 * keys * 2)


DECODE_STEP_BYTES = {batch: decode_step_bytes(batch) for batch in (1, 64)}  # at 8k context, with float32 state


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
    for batch, size in DECODE_STEP_BYTES.items():
        print(f"a decode step at batch {batch} and 8k context reads {size / 1e9:.1f} GB")
