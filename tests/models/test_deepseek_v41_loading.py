"""Configurations and checkpoints, good and bad."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import ModelConfig, SpeculationConfig
from baton.errors import CheckpointError
from baton.models.base import ModelSource
from baton.models.deepseek_v41.config import parse_config
from baton.models.deepseek_v41.engram_hash import hash_constants, read_token_map
from baton.models.deepseek_v41.model import build
from baton.models.loading.weights import Checkpoint
from benchmarks.v41_slice import slice_config
from tests.support.direct import DirectRunner
from tests.support.nvfp4 import convert_to_nvfp4
from tests.support.v41_tiny import EXACT_TOLERANCE, GOLDEN, TEXT_CASES, TINY, load_exact

CPU = torch.device("cpu")
RELEASED_SIZES = {"experts": 384, "draft_experts": 128, "engram_vocab_size": 16_000_000}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "tiny", copy_function=shutil.copyfile)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def assert_golden_logits(model):
    logits = DirectRunner(model, CPU).step({0: TEXT_CASES["len7"]["prompt_ids"]})
    torch.testing.assert_close(logits, GOLDEN["len7/exact/prompt_logits"], **EXACT_TOLERANCE)


def test_engram_constants_match_the_goldens():
    config = parse_config(read_config(TINY))
    constants = hash_constants(config, 0, CPU)
    assert read_token_map(config, TINY) == GOLDEN["engram/token_map"].tolist()
    for name in ("multipliers", "primes", "offsets"):
        assert torch.equal(getattr(constants, name), GOLDEN[f"engram/{name}"].flatten(1))


def test_engram_constants_at_released_size():
    constants = hash_constants(parse_config(slice_config(**RELEASED_SIZES)), 0, CPU)
    assert constants.primes.sum(1).tolist() == [384_006_168, 384_016_682]
    assert constants.multipliers[:, 0].tolist() == [76632096046245, 67716810739261]


def test_shards_load_as_the_same_model(folder):
    tensors = load_file(TINY / "model.safetensors")
    (folder / "model.safetensors").unlink()
    # Dealt out in turn, so that weights and their scales land in different shards.
    weight_map = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(sorted(tensors))}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    sharded = load_exact(folder, CPU)
    assert sharded.fingerprint == load_exact(TINY, CPU).fingerprint
    assert_golden_logits(sharded.model)


def test_files_saved_with_a_byte_order_mark_load(folder):
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text((TINY / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert_golden_logits(load_exact(folder, CPU).model)


@pytest.mark.parametrize(
    ("name", "replacement", "problem"),
    [
        ("layers.3.hc_ffn_base", None, "is missing"),
        ("layers.4.engram.embed.scale", None, "is missing"),
        ("layers.12.attn_norm.weight", torch.ones(64), "has no place"),
        ("layers.6.attn.compressor.wgate.weight", torch.ones(128, 64), "has no place"),
        ("head.weight", torch.ones(500, 64), "has shape"),
        ("layers.1.engram.embed.weight", torch.ones(660, 64), "is F32"),
        ("layers.1.attn.wkv.weight", torch.ones(128, 64), "is torch.float32"),
    ],
)
def test_a_bad_tensor_is_named(name, replacement, problem, folder):
    tensors = load_file(TINY / "model.safetensors") | {name: replacement}
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=re.escape(f"{name} {problem}")):
        load_exact(folder, CPU)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("quantization_config", None),
        ("quantization_config.expert_dtype", "nvfp4"),
        ("quantization_config.weight_block_size", [128, 128]),
        ("quantization_config.group_size", 32),
        ("vision_config.patch_size", None),
        ("vision_config.num_attention_heads", 3),
        ("text_config.dspark_target_layer_ids", [5, 10, 11]),
        ("text_config.dspark_noise_token_id", 512),
        ("text_config.hidden_size", None),
        ("text_config.hidden_size", "64"),
        ("text_config.head_dim", 100),
        ("text_config.hc_mult", 2),
        ("text_config.scoring_func", "sigmoid"),
        ("text_config.tie_word_embeddings", True),
        ("text_config.o_groups", 3),
        ("text_config.num_experts_per_tok", 9),
        ("text_config.compress_ratios", [0, 0, 2]),
        ("text_config.compress_ratios", [0, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1]),
        ("text_config.kv_source_layer_ids", [2, 4, 12]),
        ("text_config.index_source_layer_ids", [2, 6, 8, 10]),
        ("text_config.candidate_source_layer_id", 4),
        ("text_config.candidate_topk_blocks", 2),
        ("text_config.engram_layer_ids", [1, 7]),
        ("text_config.engram_num_embeddings", [660, 865]),
        ("text_config.engram_compressed_vocab_size", 426),
    ],
)
def test_a_bad_key_is_named(path, value, folder):
    config = read_config(folder)
    section, _, key = path.rpartition(".")
    owner = config[section] if section else config
    if value is None:
        del owner[key]
    else:
        owner[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=rf"^config\.json: .*\b{key}\b"):
        load_exact(folder, CPU)


def test_a_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        load_exact(folder, CPU)


def test_the_slice_is_the_released_model_with_three_sizes_cut_and_no_tower(reference_data):
    released = read_config(reference_data / "models" / "data" / "deepseek-v4.1")
    assert parse_config(slice_config(**RELEASED_SIZES)) == parse_config(released | {"vision_config": None})


def test_digests_name_the_tensor_that_differs(folder):
    def digests(folder, **options):
        weights = Checkpoint(folder, CPU, lambda share: None)
        build(ModelSource(folder, read_config(folder), weights, ModelConfig(), CPU, torch.float32, **options))
        return weights.digests()

    tensors = load_file(TINY / "model.safetensors")
    tensors["layers.2.ffn.experts.5.w3.weight"][0, 0] ^= 1
    tensors["layers.4.engram.embed.scale"].view(torch.uint8)[7, 0] ^= 1
    save_file(tensors, folder / "model.safetensors")
    whole, half = digests(TINY), digests(folder, encoder_only=True)
    assert set(half) < set(whole)
    differing = {name for name in half if half[name] != whole[name]}
    changed = {"layers.2.ffn.experts.*.w3.weight", "layers.4.engram.embed.scale"}
    assert differing == changed | {f"{name} (a sample)" for name in changed}


def test_an_nvfp4_conversion_gives_the_same_tokens(folder, device, caplog):
    convert_to_nvfp4(folder)
    case, runner = TEXT_CASES["len30"], DirectRunner(load_exact(folder, device, SpeculationConfig()).model, device)
    reply = case["variants"]["exact"]["greedy_ids"]
    logits = runner.step({0: case["prompt_ids"] + reply[:-1]})[-16:].cpu()
    assert logits.argmax(1).tolist() == reply
    torch.testing.assert_close(logits, GOLDEN["len30/exact/step_logits"], **EXACT_TOLERANCE)
    load_exact(folder, device, dtype="bfloat16")
    assert "slower" not in caplog.text
