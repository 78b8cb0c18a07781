"""Configurations and checkpoints of V4 and V3.2, good and bad."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.errors import CheckpointError, ConfigError
from baton.models.base import ModelSource
from baton.models.deepseek_v4 import config as v4_config
from baton.models.deepseek_v4.cache_layout import cache_spec
from baton.models.deepseek_v32 import config as v32_config
from baton.models.loading.weights import RandomWeights
from benchmarks import v4_slice, v4_vision_slice, v32_slice
from tests.support.deepseek_checkpoints import FP8, SMALLEST_V4, SMALLEST_V32, write_v4, write_v32
from tests.support.dense_checkpoints import edit_config
from tests.support.direct import DirectRunner
from tests.support.v41_tiny import load_exact

CPU = torch.device("cpu")
DRAFTING = SpeculationConfig()


def write(family, folder, **overrides):
    writer, sizes = (write_v4, SMALLEST_V4) if family == "v4" else (write_v32, SMALLEST_V32)
    return writer(folder, **sizes | overrides)


@pytest.mark.parametrize(
    ("family", "name", "replacement", "problem"),
    [
        ("v4", "layers.0.attn.indexer.compressor.ape", None, "is missing"),
        ("v4", "mtp.0.e_proj.weight", None, "is missing"),
        ("v4", "layers.1.attn.indexer.wq_b.weight", torch.ones(4), "has no place"),
        ("v4", "layers.0.attn.wq_a.scale", torch.ones(4, 4), "has shape"),
        ("v4", "layers.0.ffn.gate.tid2eid", torch.full((512, 1), 2), "names an expert outside"),
        ("v3.2", "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv", None, "is missing"),
        ("v3.2", "model.layers.0.mlp.gate.weight", torch.ones(4), "has no place"),
        ("v3.2", "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", torch.ones(32, 128), "has shape"),
        ("v3.2", "model.layers.0.self_attn.o_proj.weight", torch.ones(128, 64), "is torch.float32"),
    ],
)
def test_a_bad_tensor_is_named(family, name, replacement, problem, tmp_path):
    path = write(family, tmp_path) / "model.safetensors"
    tensors = {
        key: value.clone() for key, value in (load_file(path) | {name: replacement}).items() if value is not None
    }
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=re.escape(f"{name} {problem}")):
        load_exact(tmp_path, CPU, DRAFTING)


@pytest.mark.parametrize(
    ("keys", "given"),
    [({"expert_dtype": "int4"}, "expert_dtype int4"), ({"quantization_config": FP8}, "scale_fmt None")],
)
def test_v4_refuses_fp8_other_than_its_own(keys, given, tmp_path):
    edit_config(write("v4", tmp_path), **keys)
    with pytest.raises(CheckpointError, match=given + "; with quant_method fp8, it must be"):
        load_exact(tmp_path, CPU)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("v4", "compress_ratios", [4]),
        ("v4", "compress_ratios", [4, 3]),
        ("v4", "compress_ratios", [0, 0]),
        ("v4", "compress_ratios", [4, 128, 4]),
        ("v4", "num_hash_layers", None),
        ("v4", "head_dim", 96),
        ("v4", "scoring_func", "sigmoid"),
        ("v4", "rope_scaling", {"type": "linear", "factor": 2, "original_max_position_embeddings": 64}),
        ("v3.2", "q_lora_rank", None),
        ("v3.2", "n_group", 4),
        ("v3.2", "num_experts_per_tok", 3),
        ("v3.2", "rope_scaling", {"type": "yarn", "factor": 2, "original_max_position_embeddings": 64}),
    ],
)
def test_a_bad_key_is_named(family, key, value, tmp_path):
    edit_config(write(family, tmp_path), **{key: value})
    with pytest.raises(CheckpointError, match=rf"^config\.json: .*\b{key}\b"):
        load_exact(tmp_path, CPU)


def test_a_row_format_that_the_model_lacks_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"model\.attention_rows: .* bf16 and fp8"):
        load_exact(write("v3.2", tmp_path), CPU, attention_rows="fp4")
    with pytest.raises(ConfigError, match=r"model\.kv_cache: .*latents has too few channels"):
        load_exact(tmp_path, CPU, kv_cache="native")


@pytest.mark.parametrize(("family", "prefix"), [("v4", "mtp."), ("v3.2", "model.layers.1.")])
def test_a_checkpoint_without_its_draft_tensors_is_served_without_drafts(family, prefix, tmp_path):
    path = write(family, tmp_path) / "model.safetensors"
    assert load_exact(tmp_path, CPU, DRAFTING).drafts == 3
    save_file({key: value.clone() for key, value in load_file(path).items() if not key.startswith(prefix)}, path)
    assert load_exact(tmp_path, CPU, DRAFTING).drafts == 0


def test_rope_parameters_are_read_as_transformers_saves_them():
    released = v32_slice.slice_config()
    saved = {key: value for key, value in released.items() if not key.startswith("rope_")}
    saved["rope_parameters"] = released["rope_scaling"] | {"rope_type": "yarn", "rope_theta": 10000}
    assert v32_config.parse_config(saved) == v32_config.parse_config(released)


@pytest.mark.parametrize(
    ("parse", "whole", "released"),
    [
        (v4_config.parse_config, v4_slice.slice_config(256), "deepseek-v4-flash/config.json"),
        (
            v4_config.parse_config,
            v4_vision_slice.slice_config(256),
            "deepseek-v4-flash-vision-exp/config.reconstructed.json",
        ),
        (v32_config.parse_config, v32_slice.slice_config(61, 256), "deepseek-v3.2/config.json"),
    ],
)
def test_a_slice_is_the_released_model_cut_down(parse, whole, released, reference_data):
    assert parse(whole) == parse(json.loads((reference_data / "models" / "data" / released).read_text()))


@pytest.mark.parametrize(
    ("rows", "keys", "row_bytes", "key_bytes"),
    [("auto", "auto", 584, 68), ("fp4", "fp8", 272, 132), ("bf16", "fp4", 1024, 68)],
)
def test_v4_history_takes_the_bytes_of_its_formats(rows, keys, row_bytes, key_bytes):
    settings = ModelConfig(attention_rows=rows, index_rows=keys, block_tokens=128)
    source = ModelSource(Path(), {}, RandomWeights(CPU), settings, CPU, torch.float32)
    spec = cache_spec(v4_config.parse_config(v4_slice.slice_config()), source)
    assert spec.block_bytes(spec.groups[0]) == 21 * 32 * (row_bytes + key_bytes) + 20 * row_bytes


@pytest.mark.parametrize(("rows", "row_bytes"), [("auto", 656), ("bf16", 1152)])
def test_v32_history_takes_the_bytes_of_its_formats(rows, row_bytes, tmp_path):
    folder = write("v3.2", tmp_path, kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128)
    spec = load_exact(folder, CPU, kv_cache="native", attention_rows=rows).model.cache_spec
    assert spec.block_bytes(spec.groups[0]) == spec.block_tokens * (row_bytes + 132)


@pytest.mark.parametrize("writer", [write_v4, write_v32])
def test_random_weights_in_bfloat16_give_logits_of_unit_spread(writer, tmp_path):
    options = {"weights": "random", "dtype": "bfloat16", "kv_cache": "native"}
    runner = DirectRunner(load_exact(writer(tmp_path), CPU, DRAFTING, **options).model, CPU, sequences=1)
    assert 0.5 < runner.step({0: range(130)}).std() < 2
    assert 0.5 < runner.draft({0: 5})[1].std() < 2
