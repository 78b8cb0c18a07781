"""Reads each library's `quantization_config`. A key with a literal type admits only the values that are implemented."""

import fnmatch
import re
from collections import defaultdict
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import torch
from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.models.loading.weights import Weights
from baton.models.quantization.deepseek import DeepSeekFp8Fp4
from baton.models.quantization.fp4 import Mxfp4, Nvfp4, StackedMxfp4
from baton.models.quantization.fp8 import PER_ROW, PER_TENSOR, Fp8, TransformersFp8
from baton.models.quantization.int4 import Awq, PackedInt4
from baton.models.quantization.method import QuantMethod

T = TypeVar("T")
Size = Annotated[int, Meta(gt=0)]
GroupSize = Annotated[int, Meta(ge=-1)]  # -1 is the whole row
_EVERY_MODULE = re.compile("")


class Scheme(NamedTuple):
    """A module has the first of a checkpoint's schemes that targets it."""

    targets: re.Pattern[str]
    method: QuantMethod


def modules(patterns: list[str]) -> re.Pattern[str]:
    """Each pattern is `re:` and a regular expression, or a glob for the end of the name of a module or its parent."""
    parts = [
        each[3:] if each.startswith("re:") else f"{fnmatch.translate(f'*{each}')}|{fnmatch.translate(f'*{each}.*')}"
        for each in patterns
    ]
    try:
        return re.compile("|".join(f"(?:{part})" for part in parts) or "(?!)")
    except re.error as error:
        raise CheckpointError(f"quantization_config: a module's pattern is no regular expression: {error}") from error


def convert(given: object, kind: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`").replace("Invalid enum value", "Unsupported value")
        raise CheckpointError(f"quantization_config{where}: {problem}") from error


class _Fp8(Struct):
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Size, Size] = PER_TENSOR
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8", "fp4"] | None = None


def fp8(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    config = convert(given, _Fp8)
    if config.expert_dtype == "fp4":
        return [Scheme(_EVERY_MODULE, DeepSeekFp8Fp4(weights, dtype, config.weight_block_size[0]))]
    method = TransformersFp8(weights, dtype, config.weight_block_size, ue8m0=config.scale_fmt == "ue8m0")
    return [Scheme(_EVERY_MODULE, method)]


def mxfp4(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    return [Scheme(modules([]), StackedMxfp4(weights, dtype))]


class _Awq(Struct):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm"] = "gemm"  # transformers' newer name for the version


def awq(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    if given.get("backend") == "llm-awq":
        raise CheckpointError("quantization_config: backend 'llm-awq' has a layout that is not supported")
    return [Scheme(_EVERY_MODULE, Awq(weights, dtype, max(0, convert(given, _Awq).group_size)))]


class _ModelOptLayer(Struct, frozen=True):
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]
    group_size: Literal[16] | None = None


def modelopt(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    def method(layer: _ModelOptLayer) -> QuantMethod:
        if layer.quant_algo.endswith("NVFP4"):
            return Nvfp4(weights, dtype, inverse=False)
        return Fp8(weights, dtype, PER_TENSOR if layer.quant_algo == "FP8" else PER_ROW)

    if given.get("quant_algo") != "MIXED_PRECISION":
        return [Scheme(_EVERY_MODULE, method(convert(given, _ModelOptLayer)))]
    by_layer = defaultdict(list)
    for name, layer in convert(given.get("quantized_layers"), dict[str, Any], ".quantized_layers").items():
        by_layer[convert(layer, _ModelOptLayer, f".quantized_layers.{name}")].append(name)
    return [Scheme(modules(names), method(layer)) for layer, names in by_layer.items()]


class _Weights(Struct):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    strategy: Literal["tensor", "channel", "block", "group", "tensor_group"] = "tensor"
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["weight", "static"] | bool | None = None  # other orders scatter each group over the row


class _Activations(Struct):
    type: Literal["float"]


class _Group(Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: _Activations | None = None
    output_activations: None = None
    format: str | None = None


class _Sparsity(Struct):
    format: Literal["dense"] = "dense"


class _CompressedTensors(Struct):
    format: str
    config_groups: dict[str, Any] = {}
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] = {}


def compressed_tensors(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    config, by_name, by_class = convert(given, _CompressedTensors), [], []
    if config.transform_config:
        raise CheckpointError("quantization_config: transform_config is not supported")
    for key, section in config.config_groups.items():
        group = convert(section, _Group, f".config_groups.{key}")
        if group.weights is None:
            continue
        layout = group.format or config.format
        method = _compressed_method(layout, group.weights, group.input_activations is not None, weights, dtype)
        if method is None:
            described = ", ".join(f"{name} {value}" for name, value in msgspec.structs.asdict(group.weights).items())
            raise CheckpointError(
                f"quantization_config.config_groups.{key}: {layout} with {described} is not supported"
            )
        by_name.append(Scheme(modules(group.targets), method))
        if "Linear" in group.targets:
            by_class.append(Scheme(_EVERY_MODULE, method))
    return by_name + by_class


def _compressed_method(
    layout: str, given: _Weights, rounds_inputs: bool, weights: Weights, dtype: torch.dtype
) -> QuantMethod | None:
    if given.actorder is True or (given.type == "float" and not given.symmetric):
        return None
    group = max(0, given.group_size or 0)
    match layout, given.type, given.num_bits, given.strategy:
        case "float-quantized" | "naive-quantized", "float", 8, "tensor" | "channel" | "block":
            tile = given.block_structure or (PER_ROW if given.strategy == "channel" else PER_TENSOR)
            return Fp8(weights, dtype, tile, rounds_inputs=rounds_inputs)
        case "pack-quantized", "int", 4, "channel" | "group":
            return PackedInt4(weights, dtype, group, symmetric=given.symmetric)
        case "nvfp4-pack-quantized", "float", 4, "tensor_group" if group == 16:
            return Nvfp4(weights, dtype, inverse=True)
        case "mxfp4-pack-quantized", "float", 4, "group" if group == 32:
            return Mxfp4(weights, dtype)
    return None
