"""Weight formats: as their own libraries write them, in every family, and those that are refused."""

import functools
import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config.schema import ModelConfig
from baton.distributed.process_group import ONE_RANK
from baton.errors import CheckpointError
from baton.models.loading.memory_estimate import WeightEstimate
from baton.models.loading.weights import Checkpoint, RandomWeights
from baton.models.quantization.packed import PackedProduct
from baton.models.quantization.targets import modules
from baton.models.registry import load_model
from tests.support.dense_checkpoints import edit_config, write_dense
from tests.support.direct import DirectRunner
from tests.support.format_writers import FIXTURES, TOKENS, WRITERS, expected_logits
from tests.support.matrices import worst_row_error
from tests.support.quantized_checkpoints import FORMATS, compressed, quantize
from tests.support.sharded_models import WRITERS as FAMILIES
from tests.support.sharded_models import report

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
W4A16 = compressed("pack-quantized", **INT4)


def logits(folder, device, dtype="float32", **settings):
    model = load_model(ModelConfig(name=str(folder), dtype=dtype, **settings)).model
    return DirectRunner(model, device, sequences=1, max_length=32).step({0: TOKENS}).cpu()


def copy_of(name, folder):
    return shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)


@pytest.mark.parametrize("packed", [False, True], ids=["default", "packed"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_librarys_checkpoint_is_its_dequantised_weights(name, packed, device, monkeypatch):
    if packed:  # also on a CPU
        monkeypatch.setattr("baton.models.quantization.packed.dispatch", mock.Mock(runs_triton=lambda tensor: True))
    # auto-round gives its dequantised weights only in bfloat16, and compressed-tensors so gives FP4.
    tolerance = 0.015 if name in ("awq", "compressed-mixed") else 1e-5
    assert worst_row_error(logits(FIXTURES / name, device), expected_logits(name)) < tolerance


@pytest.mark.parametrize("name", WRITERS)
def test_bfloat16_stays_near(name, device):
    """The median, because a rounding can send a token to another expert. FP8 also rounds activations."""
    actual, expected = logits(FIXTURES / name, device, "bfloat16"), expected_logits(name)
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()
    assert error < (0.1 if "fp8" in name or "mixed" in name else 0.02)


@pytest.mark.parametrize("name", WRITERS)
def test_random_weights_take_the_format(name, device):
    asked = []
    for weights, kind in (("checkpoint", Checkpoint), ("random", RandomWeights)):
        with mock.patch.object(kind, "read", autospec=True, side_effect=kind.read) as read:
            assert 0.3 < logits(FIXTURES / name, device, weights=weights).std() < 3
        asked.append({call.args[1:] for call in read.call_args_list})
    if name.endswith("stacked"):  # random experts have tensors of their own, of the same types
        asked = [{arguments[2:] for arguments in each if ".experts." in arguments[0]} for each in asked]
    assert asked[0] == asked[1]


def test_modelopts_own_file_serves_without_a_section_in_the_config(tmp_path, device):
    edit_config(copy_of("modelopt-nvfp4", tmp_path), quantization_config=None)
    assert torch.equal(logits(tmp_path, device), logits(FIXTURES / "modelopt-nvfp4", device))


def test_modelopts_mixed_precision_gives_each_layer_its_format(tmp_path, device):
    fp8, nvfp4 = (load_file(FIXTURES / f"modelopt-{name}" / "model.safetensors") for name in ("fp8", "nvfp4"))
    tensors = {key: each for key, each in fp8.items() if "experts" not in key}
    save_file(tensors | {key: each for key, each in nvfp4.items() if "experts" in key}, tmp_path / "model.safetensors")
    layers = {f"model.layers.0.self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkvo"}
    layers["model.layers.0.mlp.experts"] = {"quant_algo": "NVFP4", "group_size": 16}
    shutil.copy(FIXTURES / "modelopt-fp8" / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    mixed, pure = logits(tmp_path, device), [logits(FIXTURES / f"modelopt-{name}", device) for name in ("fp8", "nvfp4")]
    assert all(0 < (mixed - each).norm() < (pure[0] - pure[1]).norm() for each in pure)


def test_modelopts_tiles_are_those_of_block_fp8(tmp_path, device):
    tensors = load_file(copy_of("compressed-fp8-block", tmp_path) / "model.safetensors")
    scales = {key: each[:, None, :, None].clone() for key, each in tensors.items() if key.endswith("weight_scale")}
    save_file({key: each.clone() for key, each in tensors.items()} | scales, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8_PB_WO", "group_size": 128})
    assert worst_row_error(logits(tmp_path, device), expected_logits("compressed-fp8-block")) < 1e-5


@pytest.mark.parametrize(
    "section",
    [
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
    ids=["compressed-tensors", "modelopt"],
)
def test_a_checkpoint_with_only_the_caches_scales_is_its_plain_weights(section, tmp_path, device):
    folder = write_dense(tmp_path / "scaled", "llama", quantization_config=section)
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.layers.0.self_attn.k_scale": torch.ones(1)}, folder / "model.safetensors")
    assert torch.equal(logits(folder, device), logits(write_dense(tmp_path / "plain", "llama"), device))


def test_overlapping_targets_have_the_librarys_order(tmp_path, device):
    """A name beats a regular expression, and of those the first in the alphabet wins, whatever their groups' order."""
    section = json.loads((copy_of("compressed-mixed", tmp_path) / "config.json").read_text())["quantization_config"]
    fp8, mxfp4, _ = section["config_groups"].values()
    fp8["targets"] = [r"re:.*self_attn.*"]
    mxfp4["targets"] = [r"re:.*\.v_proj", "model.layers.0.self_attn.o_proj"]
    edit_config(tmp_path, quantization_config=section)
    assert torch.equal(logits(tmp_path, device), logits(FIXTURES / "compressed-mixed", device))


def test_a_list_may_name_every_matrix_of_a_large_model():
    """As one regular expression, it would try every name for each look-up."""
    names = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(1, 79) for expert in range(768)]
    listed = modules([*names, "model.layers.0.", "gate"])
    assert all(map(listed, [*names, "model.layers.0.mlp.up_proj", "model.layers.5.mlp.gate"]))
    assert not any(map(listed, ["model.layers.79.mlp.experts.0.up_proj", "model.layers.5.mlp.shared_expert_gate"]))


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: FAMILIES[name](tmp_path_factory.mktemp("model")))


_FAMILIES = [name for name in FAMILIES if name not in ("v3.2-plain", "v4-mtp", "v4-vision", "v4.1-nvfp4")]
_CROSSED = [
    pytest.param(family, name, marks=() if (row + column) % len(FORMATS) == 0 else pytest.mark.thorough)
    for row, family in enumerate(_FAMILIES)
    for column, name in enumerate(FORMATS)
    if not (family.startswith("v4") and name == "block-fp8")  # which for these means their own format
]


@pytest.mark.parametrize(("family", "name"), _CROSSED)
def test_every_family_reads_every_format(family, name, folder_of, tmp_path, device):
    packed, plain = (report(ONE_RANK, folder, device) for folder in quantize(folder_of(family), tmp_path, name))
    assert packed.read_bytes < plain.read_bytes
    for actual, expected in zip(packed.outputs, plain.outputs, strict=True):
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["awq", "block-fp8"])
def test_gpt_osss_biases_and_activation_reach_the_packed_kernel(name, tmp_path, device, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "num_local_experts": 2}
    packed, plain = quantize(write_dense(tmp_path / "source", "gpt_oss", **sizes), tmp_path, name)
    expected = logits(plain, device)
    monkeypatch.setattr("baton.models.quantization.packed.dispatch", mock.Mock(runs_triton=lambda tensor: True))
    assert worst_row_error(logits(packed, device), expected) < 1e-5


@pytest.mark.parametrize("name", ["awq", "nvfp4"])
def test_the_estimate_of_a_gpus_memory_is_near_what_packed_weights_take(name, tmp_path, device, triton_path):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 8}
    folder, _ = quantize(write_dense(tmp_path / "source", "llama", **sizes), tmp_path, name)
    with (
        mock.patch("baton.models.registry.WeightEstimate") as estimate,
        mock.patch("baton.models.quantization.packed.PackedProduct", side_effect=PackedProduct) as products,
        mock.patch.object(PackedProduct, "with_gated_silu", return_value=None),
    ):
        load_model(ModelConfig(name=str(folder), dtype="bfloat16"))
    held = sum(call.args[0].codes.nbytes + call.args[0].scales.nbytes for call in products.call_args_list)
    assert WeightEstimate(*estimate.call_args.args).most_held(ONE_RANK) == pytest.approx(held, rel=0.03)


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ("fp8", "must be an object"),
        ({"quant_method": "gptq"}, "'gptq' is not one of awq, compressed-tensors, fp8, modelopt, mxfp4"),
        ({"load_in_4bit": True}, "quant_method None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2' - at `fmt`"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "group of 24"),
        ({"quant_method": "awq", "bits": 8}, "8 - at `bits`"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv' - at `version`"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ' - at `quant_algo`"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "32 - at `group_size`"),
        (compressed("int-quantized", strategy="channel"), "group_0: int-quantized with type int, num_bits 8"),
        (compressed("pack-quantized", **INT4 | {"num_bits": 8}), "num_bits 8"),
        (compressed("pack-quantized", **INT4, actorder="group"), "'group' - at `weights.actorder`"),
        (compressed("pack-quantized", {"type": "int"}, **INT4), "'int' - at `input_activations.type`"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W4A16 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        (W4A16 | {"config_groups": {"a": {"targets": ["re:("], "weights": INT4}}}, "no regular expression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_before_any_weight_is_read(section, named, tmp_path, device, monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda *_, **__: pytest.fail("a weight was read"))
    edit_config(copy_of("compressed-w4a16", tmp_path), quantization_config=section)
    with pytest.raises(CheckpointError, match=f"quantization_config.*{named}"):
        logits(tmp_path, device)


def test_stacked_experts_in_another_format_are_refused(tmp_path, device):
    edit_config(copy_of("mxfp4", tmp_path), quantization_config=W4A16)
    with pytest.raises(CheckpointError, match=r"experts\.\w+_proj_\w+: .* only as mxfp4"):
        logits(tmp_path, device)


def test_experts_of_one_layer_in_two_formats_are_refused_before_any_weight_is_read(tmp_path, device, monkeypatch):
    tensors = {key: each.clone() for key, each in load_file(FIXTURES / "modelopt-fp8" / "model.safetensors").items()}
    name = "model.layers.0.mlp.experts.2.down_proj"
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float() * tensors.pop(f"{name}.weight_scale")
    save_file(tensors, copy_of("modelopt-fp8", tmp_path) / "model.safetensors")
    monkeypatch.setattr(Checkpoint, "read", lambda *_, **__: pytest.fail("a weight was read"))
    with pytest.raises(CheckpointError, match=f"{name} .*differ in format"):
        logits(tmp_path, device)
