"""Every model family, as the contract test runs it. A new family is one more entry."""

from pathlib import Path

from tests.support import glm5_next_checkpoints as glm5_next
from tests.support.deepseek_checkpoints import SMALLEST_GLM5, SMALLEST_V4, SMALLEST_V32, write_glm5, write_v4, write_v32
from tests.support.dense_checkpoints import write_dense
from tests.support.hybrid_checkpoints import SMALLEST, write_hybrid
from tests.support.quantized_checkpoints import quantize
from tests.support.v4_tiny import VISION

V41_TINY = Path(__file__).parents[1] / "data" / "deepseek-v4.1-tiny"
EXACT = ["model.dtype=float32", "model.kv_cache=unrounded"]
NGRAM = "speculation.method=ngram"  # for a family without a draft model


def _dense(model_type):
    def write(folder):
        write_dense(folder, model_type)
        return folder

    return write


# name -> (a function from a scratch folder to the checkpoint's folder, settings)
FAMILIES = {
    "llama": (_dense("llama"), [NGRAM]),
    "qwen2": (_dense("qwen2"), [NGRAM, "model.block_tokens=8", "speculation.draft_tokens=7"]),
    "qwen3": (_dense("qwen3"), [NGRAM]),
    "qwen3-moe": (_dense("qwen3_moe"), [NGRAM]),
    "qwen3-moe-awq": (lambda folder: quantize(write_dense(folder / "source", "qwen3_moe"), folder, "awq")[0], [NGRAM]),
    "gpt-oss": (_dense("gpt_oss"), [NGRAM, "model.block_tokens=8"]),
    "qwen3.5-moe": (lambda folder: write_hybrid(folder, "qwen3_5_moe", **SMALLEST), ["model.block_tokens=16"]),
    "deepseek-v3.2": (lambda folder: write_v32(folder, **SMALLEST_V32), ["model.block_tokens=8"]),
    "glm-5": (lambda folder: write_glm5(folder, **SMALLEST_GLM5), ["model.block_tokens=8"]),
    "glm-5-next": (lambda folder: glm5_next.write_glm5_next(folder, **glm5_next.SMALLEST), ["model.block_tokens=8"]),
    "deepseek-v4-mtp": (lambda folder: write_v4(folder, **SMALLEST_V4), ["model.block_tokens=8"]),
    "deepseek-v4-vision": (lambda _: VISION, ["model.block_tokens=16"]),
    "deepseek-v4.1": (lambda _: V41_TINY, ["model.decoder_replay=false", "model.block_tokens=8"]),
    "deepseek-v4.1-replay": (lambda _: V41_TINY, []),
}
