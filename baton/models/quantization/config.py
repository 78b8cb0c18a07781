"""Chooses a checkpoint's quantisation method from its config.json."""

from typing import Any

import torch

from baton.errors import CheckpointError
from baton.models.loading.weights import Weights
from baton.models.quantization.deepseek import DeepSeekFp8Fp4
from baton.models.quantization.fp8 import Fp8
from baton.models.quantization.method import Mlp, QuantMethod
from baton.models.quantization.unquantized import Unquantized


class Quantization:
    def __init__(self, config_json: dict[str, Any], weights: Weights, dtype: torch.dtype) -> None:
        self.plain = Unquantized(weights, dtype)
        self._method = _choose_method(config_json, weights, dtype) or self.plain

    def unit(self, width: int) -> int:
        """Ranks may cut a matrix of `width` inputs at multiples of this, whether or not it is quantised."""
        return self._method.unit(width)

    def of_matrix(self, name: str) -> QuantMethod:
        return self._method if self._method.stores(name) else self.plain

    def of_experts(self, prefix: str, mlp: Mlp) -> QuantMethod:
        return self.plain if self.plain.stores_stacked(prefix) else self.of_matrix(f"{prefix}.0.{mlp.names[0]}")


def _choose_method(config_json: dict[str, Any], weights: Weights, dtype: torch.dtype) -> QuantMethod | None:
    given = config_json.get("quantization_config")
    if not given:
        return None
    if given.get("quant_method") != "fp8":
        raise CheckpointError(f"config.json: quantization_config has quant_method {given.get('quant_method')}")
    if given.get("expert_dtype", config_json.get("expert_dtype")) == "fp4":
        return DeepSeekFp8Fp4(weights, dtype, given["weight_block_size"][0])
    return Fp8(weights, dtype)
