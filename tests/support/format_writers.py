"""Quantises checkpoints with each format's own library, and writes `tests/data/formats` with them.

    pip install accelerate auto-round compressed-tensors nvidia-modelopt
    python -m tests.support.format_writers [FORMAT]...      # the fixtures
    python -m tests.support.format_writers FORMAT --model NAME --out FOLDER [--group 64]

A writer saves the quantised checkpoint, and returns a plain model with the library's own dequantised weights. The tests
need none of these libraries.
"""

import argparse
import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from baton.hub import model_folder
from tests.support.dense_checkpoints import write_dense

FIXTURES = Path(__file__).parents[1] / "data" / "formats"
TOKENS = [(7 * index * index + 3) % 64 for index in range(24)]
_SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_BY_FAMILY = {
    "qwen3_moe": {"hidden_size": 64, "head_dim": 32, "num_experts": 3, "moe_intermediate_size": 64},
    "gpt_oss": {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96},
}


def expected_logits(name):
    """Of `TOKENS`, from transformers in float32 on the library's dequantised weights."""
    return load_file(FIXTURES / name / "logits.bin")["logits"]


def _load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


def _with_weights_of(other, source):
    model = _load(source).float()
    weights = {name: value for name, value in other.state_dict().items() if name.endswith(".weight")}
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model


def _save(source, folder, tensors, section):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": section}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def block_fp8(source, folder, group):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize  # its quantiser insists on a GPU

    config = transformers.FineGrainedFP8Config()
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = load_file(source / "model.safetensors")
    tensors |= quantize.convert({name: value for name, value in tensors.items() if name.endswith("_proj.weight")})
    _save(source, folder, tensors, config.to_dict())
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def compressed(presets, source, folder, group):
    """`presets` gives each preset's targets."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {name: quantization.preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    for name in {"W4A16", "W4A16_ASYM"} & set(groups):
        groups[name].weights.group_size = group
    model, config = _load(source), quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "quantization_scheme")):
        rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
        tiles = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        least, most, whole = tiles.amin((1, 3)), tiles.amax((1, 3)), None
        if hasattr(module, "weight_global_scale"):
            whole = module.weight_global_scale.data = generate_gparam(least.min(), most.max())
        scales, zeros = calculate_qparams(least, most, module.quantization_scheme.weights, whole)
        module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
        for name in ("input_scale", "input_global_scale"):
            getattr(module, name, torch.empty(0)).data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    model.float()
    compressor.decompress_model(model)
    return _with_weights_of(model, source)


def modelopt(preset, source, folder, group):
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = _load(source)
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, getattr(quantization, preset), lambda each: each(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)
    return _modelopt_values(source, folder)


def _modelopt_values(source, folder):
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    tensors = load_file(folder / "model.safetensors")

    def dequantized(values, scale, factor):
        shape = torch.Size([len(values), 2 * values.shape[1]])
        if values.dtype != torch.uint8:
            return from_quantized_weight(values, scale.view(-1, 1), "fp8", torch.float32)
        if factor is None:
            return MXFP4QTensor(shape, torch.float32, values).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        return NVFP4QTensor(shape, torch.float32, values).dequantize(
            scale=scale, double_scale=factor, block_sizes={-1: 16}
        )

    for key in [key for key in tensors if key.endswith("weight_scale")]:
        scale, factor = tensors[key], tensors.get(f"{key}_2")
        if key.endswith(".weight_scale"):
            tensors[name] = dequantized(tensors[name := key.removesuffix("_scale")], scale, factor)
        else:  # gpt-oss's experts, which it has quantised as [experts, outputs, inputs] and transposed back
            stack = tensors[name := key.removesuffix("_weight_scale")].mT
            rows = dequantized(stack.flatten(0, 1).contiguous(), scale.mT.flatten(0, 1).contiguous(), factor)
            tensors[name] = rows.unflatten(0, stack.shape[:2]).mT.contiguous()
    with tempfile.TemporaryDirectory() as plain:  # transformers stacks the experts as it loads them
        _save(source, Path(plain), {name: value for name, value in tensors.items() if "_scale" not in name}, None)
        return transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)


def mxfp4(source, folder, group):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        stack = tensors.pop(name).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(stack, 32)
        tensors[f"{name}_blocks"] = packed._quantized_data.view(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.view(*stack.shape[:2], -1)
    _save(source, folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    return _load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


def awq(source, folder, group):
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, AR_WORK_SPACE=scratch):
        rounding = AutoRound(_load(source), tokenizer, group_size=group, sym=False, iters=0, disable_opt_rtn=True)
        model = _with_weights_of(rounding.quantize()[0], source)
        rounding.save_quantized(str(folder), format="auto_awq")
    return model


# name -> the writer, and the fixture's family
WRITERS = {
    "block-fp8": (block_fp8, "qwen3"),
    "compressed-fp8-dynamic": (partial(compressed, {"FP8_DYNAMIC": ["Linear"]}), "qwen2"),
    "compressed-fp8-block": (partial(compressed, {"FP8_BLOCK": ["Linear"]}), "llama"),
    "compressed-w4a16": (partial(compressed, {"W4A16": ["Linear"]}), "llama"),
    "compressed-w4a16-asym": (partial(compressed, {"W4A16_ASYM": ["Linear"]}), "qwen2"),
    "compressed-mixed": (
        partial(compressed, {"FP8": [r"re:.*\.[qk]_proj"], "MXFP4A16": [r"re:.*\.[vo]_proj"], "NVFP4": ["Linear"]}),
        "llama",
    ),
    "modelopt-fp8": (partial(modelopt, "FP8_DEFAULT_CFG"), "qwen3_moe"),
    "modelopt-nvfp4": (partial(modelopt, "NVFP4_DEFAULT_CFG"), "qwen3_moe"),
    "modelopt-nvfp4-stacked": (partial(modelopt, "NVFP4_DEFAULT_CFG"), "gpt_oss"),
    "modelopt-mxfp4": (partial(modelopt, "MXFP4_DEFAULT_CFG"), "llama"),
    "mxfp4": (mxfp4, "gpt_oss"),
    "awq": (awq, "qwen2"),
}


def write_fixture(name):
    (write, family), folder = WRITERS[name], FIXTURES / name
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        sizes = _SIZES | _HEADS | _BY_FAMILY.get(family, {})
        _load(write_dense(source, family, **sizes)).save_pretrained(source)
        model = write(Path(source), Path(out), 64)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(out, folder, ignore=shutil.ignore_patterns("token*", "generation*", "quantization_config.json"))
    save_file({"logits": model(torch.tensor([TOKENS])).logits[0].detach()}, folder / "logits.bin")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*")
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--group", type=int, default=128)
    given = parser.parse_args()
    if given.model is None:
        for name in given.formats or WRITERS:
            write_fixture(name)
        return
    source = model_folder(given.model, with_weights=True)
    shutil.copytree(source, given.out, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    WRITERS[given.formats[0]][0](source, given.out, given.group).save_pretrained(given.out / "dequantised")


if __name__ == "__main__":
    main()
