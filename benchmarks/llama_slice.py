"""Llama-3.1-8B, whole.

`python -m benchmarks.llama_slice FOLDER` writes its config.json. Serve the folder with `--set model.weights=random`.
"""

from typing import Any

from benchmarks.slices import write_from_command_line


def slice_config() -> dict[str, Any]:
    return {
        "model_type": "llama",
        "eos_token_id": 128001,
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    }


def decode_step_bytes(batch: int, context: int = 8192) -> float:
    config = slice_config()
    hidden, row = config["hidden_size"], 2 * config["num_key_value_heads"] * config["head_dim"]
    layer = hidden * (2 * hidden + row + 3 * config["intermediate_size"]) + batch * context * row
    return 2.0 * (config["num_hidden_layers"] * layer + config["vocab_size"] * hidden)


DECODE_STEP_BYTES = {batch: decode_step_bytes(batch) for batch in (1, 64)}  # at 8k context


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
