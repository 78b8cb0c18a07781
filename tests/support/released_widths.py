"""Every family at its released widths, with random weights. All but V4.1 have fewer layers, of every kind."""

from typing import NamedTuple

from benchmarks import glm_slices, hybrid_slice, llama_slice, memory_floor, v4_slice, v32_slice, v41_slice
from benchmarks.formats import FORMATS
from benchmarks.slices import write_config
from tests.support.families import NGRAM


class Released(NamedTuple):
    config: dict
    extra: tuple = ()

    def settings(self, folder):
        write_config(folder, self.config)
        return [f"model.name={folder}", "model.weights=random", *self.extra]


_LLAMA = llama_slice.slice_config() | {"num_hidden_layers": 2}
RELEASED_WIDTHS = {
    "deepseek-v4.1-slice": Released(v41_slice.slice_config()),
    "deepseek-v4": Released(
        v4_slice.slice_config() | {"num_hidden_layers": 5, "compress_ratios": [0, 0, 4, 128, 4, 0]}
    ),
    "deepseek-v3.2": Released(v32_slice.slice_config(layers=2) | {"first_k_dense_replace": 1}),
    "llama": Released(_LLAMA, (NGRAM,)),
    **{
        f"llama-{name}": Released(_LLAMA | {"quantization_config": FORMATS[name]}, (NGRAM,))
        for name in FORMATS
        if FORMATS[name]
    },
    "llama-fp8-cache": Released(_LLAMA, (NGRAM, "model.attention_rows=fp8")),
    "qwen2": Released(
        _LLAMA | {"model_type": "qwen2", "hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4},
        (NGRAM,),
    ),
    "qwen3": Released(_LLAMA | {"model_type": "qwen3", "intermediate_size": 12288}, (NGRAM,)),
    "qwen3.5-moe": Released(hybrid_slice.slice_config() | {"num_hidden_layers": 4}),
    "qwen3-moe": Released(memory_floor.QWEN3_30B_A3B | {"num_hidden_layers": 2, "num_experts": 32}, (NGRAM,)),
    "gpt-oss": Released(memory_floor.GPT_OSS_20B | {"num_hidden_layers": 2}, (NGRAM,)),
    "glm-5": Released(glm_slices.glm5_config(layers=4, experts=16)),
    "glm-5-next": Released(glm_slices.glm5_next_config(layers=4, experts=18)),
}
