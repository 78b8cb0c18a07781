"""Reads each library's `quantization_config`. A key with a literal type admits only the values that are implemented."""

import functools
from collections import defaultdict
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import torch
from msgspec import Meta, Struct

from baton.errors import CheckpointError
from baton.models.loading.weights import Weights
from baton.models.quantization.deepseek import DeepSeekFp8Fp4
from baton.models.quantization.fp4 import Mxfp4, Nvfp4, StackedMxfp4
from baton.models.quantization.fp8 import PER_ROW, PER_TENSOR, TILE, Fp8, TransformersFp8
from baton.models.quantization.int4 import Awq, PackedInt4
from baton.models.quantization.method import QuantMethod
from baton.models.quantization.targets import Targets, every_module, modules

T = TypeVar("T")
Size = Annotated[int, Meta(gt=0)]
GroupSize = Annotated[int, Meta(ge=-1)]  # -1 is the whole row
_CLASSES = {"Embedding": modules(["embed_tokens", "embed"]), "Linear": every_module}


class Scheme(NamedTuple):
    """A module has the first of a checkpoint's schemes that targets it."""

    targets: Targets
    method: QuantMethod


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
        return [Scheme(every_module, DeepSeekFp8Fp4(weights, dtype, config.weight_block_size[0]))]
    method = TransformersFp8(weights, dtype, config.weight_block_size, ue8m0=config.scale_fmt == "ue8m0")
    return [Scheme(every_module, method)]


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
    return [Scheme(every_module, Awq(weights, dtype, max(0, convert(given, _Awq).group_size)))]


class _ModelOptLayer(Struct, frozen=True):
    quant_algo: Literal[
        "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A8_MXFP4_FP8"
    ]
    group_size: int | None = None


def modelopt(given: dict[str, Any], weights: Weights, dtype: torch.dtype) -> list[Scheme]:
    nvfp4, mxfp4 = Nvfp4(weights, dtype, inverse=False), Mxfp4(weights, dtype, "weight")
    methods: dict[str, tuple[QuantMethod, int | None]] = {  # each with the size of its groups
        "FP8": (Fp8(weights, dtype, PER_TENSOR), None),
        "FP8_PER_CHANNEL_PER_TOKEN": (Fp8(weights, dtype, PER_ROW), None),
        "FP8_PB_WO": (Fp8(weights, dtype, (TILE, TILE), rounds_inputs=False), TILE),
        **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), (nvfp4, 16)),
        **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), (mxfp4, 32)),
    }

    def method(layer: _ModelOptLayer) -> QuantMethod:
        chosen, group = methods[layer.quant_algo]
        if group and layer.group_size not in (None, group):
            raise CheckpointError(f"quantization_config: Unsupported value {layer.group_size} - at `group_size`")
        return chosen

    if "quant_algo" not in given and any(key.startswith("kv_cache") for key in given):  # only its cache is quantised
        return []
    if given.get("quant_algo") != "MIXED_PRECISION":
        return [Scheme(every_module, method(convert(given, _ModelOptLayer)))]
    by_layer = defaultdict(list)
    for name, layer in convert(given.get("quantized_layers"), dict[str, Any], ".quantized_layers").items():
        by_layer[convert(layer, _ModelOptLayer, f".quantized_layers.{name}")].append(name)
    return [Scheme(modules(names), method(layer)) for layer, names in by_layer.items()]


class _Weights(Struct, frozen=True):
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
    config, by_target = convert(given, _CompressedTensors), dict[str, QuantMethod]()
    # Groups with equal settings share a method, so that their matrices can be joined.
    method_of = functools.cache(functools.partial(_compressed_method, weights=weights, dtype=dtype))
    if config.transform_config:
        raise CheckpointError("quantization_config: transform_config is not supported")
    for key, section in config.config_groups.items():
        group = convert(section, _Group, f".config_groups.{key}")
        if group.weights is None:
            continue
        layout = group.format or config.format
        method = method_of(layout, group.weights, group.input_activations is not None)
        if method is None:
            described = ", ".join(f"{name} {value}" for name, value in msgspec.structs.asdict(group.weights).items())
            raise CheckpointError(
                f"quantization_config.config_groups.{key}: {layout} with {described} is not supported"
            )
        by_target |= dict.fromkeys(group.targets, method)
    # As in the library, a name goes before the regular expressions, those go by the alphabet, and a class comes last.
    names, expressions = defaultdict(list), []
    for target, method in sorted(by_target.items()):
        if target.startswith("re:"):
            expressions.append(Scheme(modules([target]), method))
        elif target not in _CLASSES:
            names[method].append(target)
    classes = [Scheme(targets, by_target[name]) for name, targets in _CLASSES.items() if name in by_target]
    return [*(Scheme(modules(listed), method) for method, listed in names.items()), *expressions, *classes]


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
