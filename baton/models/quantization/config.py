"""Gives each of a checkpoint's matrices its quantisation method, or refuses the checkpoint."""

import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.errors import CheckpointError
from baton.hub import read_json
from baton.models.loading.weights import Weights
from baton.models.quantization import schemes
from baton.models.quantization.fp4 import StackedMxfp4
from baton.models.quantization.method import Mlp, QuantMethod, Region, stores_stacked
from baton.models.quantization.targets import modules
from baton.models.quantization.unquantized import Unquantized

_READERS: dict[str, Callable[[dict[str, Any], Weights, torch.dtype], list[schemes.Scheme]]] = {
    "awq": schemes.awq,
    "compressed-tensors": schemes.compressed_tensors,
    "fp8": schemes.fp8,
    "modelopt": schemes.modelopt,
    "mxfp4": schemes.mxfp4,
}
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj[._](?!bias$).+")
_LONE_EXPERT = re.compile(r"((.+\.experts)\.\d+\.\w+)\.\w+")
_UNUSED = {
    r".+[._](input_scale|input_global_scale|input_zero_point|activation_scale)": (
        "activations stay unrounded, or get a scale for each token"
    ),
    r".+\.([qkv]|kv|prob|[kv]_proj\.output)_(scale|zero_point)": "the cache is stored without scales",
    r".+\.weight_shape": "config.json gives the shape",
}


def _find_section(config_json: dict[str, Any]) -> Any:
    """The `quantization_config`, at the top level or in the language model's section."""
    text = config_json.get("text_config")
    parts = [config_json, text] if isinstance(text, dict) else [config_json]
    found = (part.get(key) for part in parts for key in ("quantization_config", "compression_config"))
    return next(filter(None, found), None)


def with_modelopt_file(config_json: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Older releases of ModelOpt keep their settings only in a file beside config.json."""
    path = folder / "hf_quant_config.json"
    if _find_section(config_json) or not path.exists():
        return config_json
    return config_json | {"quantization_config": {"quant_method": "modelopt"} | read_json(path)}


class Quantization:
    def __init__(self, config_json: dict[str, Any], weights: Weights, dtype: torch.dtype) -> None:
        self.plain, self._weights, self._dtype = Unquantized(weights, dtype), weights, dtype
        section, names = _read_section(config_json), weights.names()
        self._schemes = _READERS[section["quant_method"]](section, weights, dtype) if section else []
        self._is_random = not names
        lists = schemes.convert([section.get(key, []) for key in _EXCLUSIONS if self._is_random], list[list[str]])
        self._excluded = modules(itertools.chain(*lists))
        self._stacked = next((method for _, method in self._schemes if isinstance(method, StackedMxfp4)), None)
        self.unused = _UNUSED if section else {}  # for `ShardingPlan.unused`
        self._check_experts(names)

    def unit(self, width: int) -> int:
        """Ranks may cut a matrix of `width` inputs at multiples of this, whether or not it is quantised."""
        return math.lcm(self.plain.unit(width), *(method.unit(width) for _, method in self._schemes))

    def of_matrix(self, name: str) -> QuantMethod:
        """The stored tensors decide whether a matrix is quantised, because the lists in config.json are often wrong."""
        method = self._targeted(name)
        if method and (not self._excluded(name) if self._is_random else method.stores(name)):
            return method
        return self.plain

    def of_experts(self, prefix: str, mlp: Mlp) -> QuantMethod:
        if stores_stacked(self._weights, prefix):
            name = f"{prefix}.down_proj"
            return self.plain if self._weights.is_plain(name) else self._targeted(name) or self.plain
        if mlp.interleaved and self._stacked:
            return self._stacked
        return self.of_matrix(f"{prefix}.0.{mlp.names[0]}")

    def read_floats(
        self, name: str, outputs: int, inputs: int, *, rows: range | None = None, std: float | None = None
    ) -> Tensor:
        """A matrix that is seldom stored quantised and never used so, such as a router's. Random ones have `std`."""
        region = Region(name, outputs, inputs, [range(outputs) if rows is None else rows], range(inputs))
        if not self._is_random and (method := self.of_matrix(name)) is not self.plain:
            return method.dequantize(method.read(region))
        std = std or inputs**-0.5
        return self._weights.read(f"{name}.weight", region.shape, self._dtype, std=std, shard=region.shard())

    def _targeted(self, name: str) -> QuantMethod | None:
        return next((method for targets, method in self._schemes if targets(name)), None)

    def _check_experts(self, names: list[str]) -> None:
        for found in filter(None, map(_STACKED_EXPERTS.fullmatch, names)):
            method = self._targeted(f"{found[1]}.down_proj")
            if not (self._stacked or (method and method.reads_stacked)):
                raise CheckpointError(
                    f"tensor {found[0]}: experts that share a tensor can be quantised only as mxfp4, as fp8, "
                    "or as ModelOpt's FP8 or NVFP4"
                )
        firsts: dict[str, str] = {}  # of each layer's matrices
        for matrix, layer in {each[1]: each[2] for each in map(_LONE_EXPERT.fullmatch, names) if each}.items():
            if self.of_matrix(matrix) is not self.of_matrix(first := firsts.setdefault(layer, matrix)):
                raise CheckpointError(f"{first} and {matrix} differ in format, but a layer's experts must have one")


def _read_section(config_json: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` as a flat object without nulls, whose `quant_method` has a reader, or empty."""
    given = _find_section(config_json)
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise CheckpointError("config.json: quantization_config must be an object")
    if isinstance(nested := given.get("quantization"), dict):  # as in ModelOpt's own file
        given = given | nested
    method = given.get("quant_method", "modelopt" if "quant_algo" in given else None)
    if not isinstance(method, str) or method not in _READERS:
        raise CheckpointError(f"quantization_config: quant_method {method!r} is not one of {', '.join(_READERS)}")
    given = {"quant_method": method, "expert_dtype": config_json.get("expert_dtype")} | given
    return {key: value for key, value in given.items() if value is not None}
