"""The V4-Vision slice: the V4 slice's backbone, with the released tower and three DSpark stages in place of MTP.

`python -m benchmarks.v4_vision_slice FOLDER` writes its config.json. Serve it with `--set model.weights=random`.
"""

from typing import Any

from benchmarks import v4_slice
from benchmarks.slices import write_from_command_line

DECODE_STEP_BYTES = v4_slice.DECODE_STEP_BYTES


def slice_config(experts: int = 7) -> dict[str, Any]:
    """With 256 experts this is the released model."""
    text = v4_slice.slice_config(experts)
    return text | {
        "rms_norm_eps": 1e-20,
        "compress_ratios": [*text["compress_ratios"], 0, 0],
        "num_nextn_predict_layers": 3,
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": [40, 41, 42],
        "dspark_markov_rank": 256,
        "vision_n_layers": 32,
        "vision_dim": 1024,
        "vision_n_heads": 16,
        "vision_inter_dim": 2816,
        "vision_patch_size": 14,
        "vision_downsample_ratio": 3,
        "vision_max_n_token": 384,
        "vision_min_pixels": 147456,
        "vision_max_wh_ratio": 8,
        "vision_rope_theta": 10000.0,
    }


if __name__ == "__main__":
    write_from_command_line(__doc__, slice_config())
