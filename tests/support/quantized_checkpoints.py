"""Rewrites any family's checkpoint in a weight format, from the format's definition."""

import itertools
import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from tests.support.matrices import E2M1

# Every matrix of a layer, routers included, and the head.
_MATRIX = re.compile(r"(?!.*(embed|vision|aligner|visual|confidence))(.*(layers|mtp)\..+|(lm_)?head)\.weight")
_STACK = re.compile(r".+\.experts\.(gate_up|down)_proj")


def _tiles(matrix, height, width):
    """Each tile's largest magnitude, and a function that gives each weight its tile's entry."""
    rows, columns = matrix.shape
    padded = pad(matrix.abs(), (0, -columns % width, 0, -rows % height))
    peaks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)) + 1e-3
    return peaks, lambda each: each.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]


def _words(codes, order=range(8)):
    eights = pad(codes.long(), (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))
    return sum(eights[:, :, column] << 4 * nibble for nibble, column in enumerate(order)).int()


def _fp8(matrix, height, width, name):
    peaks, spread = _tiles(matrix, height, width or matrix.shape[1])
    values = (matrix / spread(peaks / 440)).to(torch.float8_e4m3fn)
    return {"weight": values, name: peaks / 440}, values.float() * spread(peaks / 440)


def _int4(matrix, group):
    peaks, spread = _tiles(matrix, 1, group)
    scales, zeros = (peaks / 7).half(), 6 + torch.arange(peaks.numel()).view_as(peaks) % 5
    codes = (matrix / spread(scales) + spread(zeros)).round().clamp(0, 15)
    return codes, scales, zeros, (codes - spread(zeros)) * spread(scales)


def _w4a16(matrix):
    codes, scales, zeros, values = _int4(matrix, 48)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_zero_point": _words(zeros.T).T}
    return tensors | {"weight_shape": torch.tensor(matrix.shape)}, values


def _awq(matrix):
    (codes, scales, zeros, values), order = _int4(matrix, 64), (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}, values


def _nvfp4(matrix):
    peaks, spread = _tiles(matrix, 1, 16)
    factor, levels = peaks.max() / 6 / 400, torch.tensor(E2M1)
    scales = (peaks / 6 / factor).to(torch.float8_e4m3fn)
    codes = ((matrix / spread(scales.float() * factor))[:, :, None] - levels).abs().argmin(2)
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    return tensors, levels[codes] * spread(scales.float()) * factor


def compressed(layout, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}


# name -> a function from a matrix to its tensors and their values, and the quantization_config
FORMATS = {
    "block-fp8": (
        lambda matrix: _fp8(matrix, 128, 128, "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8-by-row": (
        lambda matrix: _fp8(matrix, 1, 0, "weight_scale"),
        compressed("float-quantized", {"type": "float"}, type="float", strategy="channel"),
    ),
    "w4a16": (_w4a16, compressed("pack-quantized", num_bits=4, strategy="group", group_size=48, symmetric=False)),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}),
    "nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}


def quantize(source, folder, name):
    """Returns two checkpoints under `folder`, with one config.json: in the format, and with its values as floats."""
    (convert, section), plain, packed = FORMATS[name], _plain_tensors(source), {}
    for key, matrix in list(plain.items()):
        if _MATRIX.fullmatch(key) and matrix.ndim == 2 and matrix.shape[1] % 16 == 0:
            tensors, plain[key] = convert(matrix.float())
            packed |= {key.removesuffix("weight") + part: each for part, each in tensors.items()}
        else:
            packed[key] = matrix
    for key in list(filter(_STACK.fullmatch, plain)):
        if name in ("block-fp8", "nvfp4"):
            _quantize_stack(key, name, packed, plain)
        elif f"{key}_bias" in plain:
            _quantize_each_expert(key, convert, packed, plain)
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": section}
    for part, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / part, ignore=shutil.ignore_patterns("model*"), copy_function=shutil.copyfile)
        (folder / part / "config.json").write_text(json.dumps(config))
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / part / "model.safetensors")
    return folder / "packed", folder / "plain"


def _quantize_stack(key, name, packed, plain):
    """As transformers saves FP8, and as ModelOpt saves NVFP4, with one factor for all. gpt-oss's stay transposed."""
    stored = (lambda stack: stack.mT) if f"{key}_bias" in plain else (lambda stack: stack)
    convert, stack = FORMATS[name][0], stored(plain[key])
    if name == "nvfp4":
        whole, values = convert(stack.flatten(0, 1))
        parts = {part: each.unflatten(0, stack.shape[:2]) if each.ndim else each for part, each in whole.items()}
    else:
        by_expert, values = zip(*map(convert, stack), strict=True)
        parts, values = (
            {part: torch.stack([each[part] for each in by_expert]) for part in by_expert[0]},
            torch.cat(values),
        )
    plain[key] = stored(values.view(stack.shape))
    for part, each in parts.items():
        suffix = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(part, f"_{part}")
        packed[key + suffix] = stored(each) if each.ndim else each


def _quantize_each_expert(key, convert, packed, plain):
    """As auto-round saves gpt-oss: each expert has linear layers of its own."""
    prefix, _, matrix = key.rpartition(".")
    stack, biases = packed.pop(key).mT.clone(), packed.pop(f"{key}_bias")
    names = ["down_proj"] if matrix == "down_proj" else ["gate_proj", "up_proj"]
    for expert, (first, name) in itertools.product(range(len(stack)), enumerate(names)):
        rows = expert, slice(first, None, len(names))
        tensors, stack[rows] = convert(stack[rows].clone())
        tensors["bias"] = biases[rows].clone()
        packed |= {f"{prefix}.{expert}.{name}.{part}": each for part, each in tensors.items()}
    plain[key] = stack.mT


def _plain_tensors(source):
    """Undoes the FP8 and FP4 that some families' tiny checkpoints come in."""
    tensors = {key: each for path in source.glob("model*.safetensors") for key, each in load_file(path).items()}
    for key in filter(_MATRIX.fullmatch, list(tensors)):
        values, name = tensors[key], key.removesuffix(".weight")
        if values.dtype == torch.int8:
            pairs, scales = values.view(torch.uint8).long(), tensors.pop(f"{name}.scale").float()
            values = torch.tensor(E2M1)[torch.stack([pairs % 16, pairs // 16], 2).flatten(1)]
            tensors[key] = values * scales.repeat_interleave(32, 1)
        elif values.dtype == torch.float8_e4m3fn:
            scale, tile = ("scale", 32) if f"{name}.scale" in tensors else ("weight_scale_inv", 128)
            _, spread = _tiles(values.float(), tile, tile)
            tensors[key] = values.float() * spread(tensors.pop(f"{name}.{scale}").float())
    return tensors
