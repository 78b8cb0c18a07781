"""Unquantised projections."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.models.base import ModelSource

_TYPICAL_ROWS = 16  # a hint for oneDNN's choice of layout; any number of rows works


def read_matrix(source: ModelSource, name: str, outputs: int, inputs: int) -> Tensor:
    return source.weights.read(f"{name}.weight", (outputs, inputs), source.dtype, std=inputs**-0.5)


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias
        # A BLAS repacks the weight on every call, which is a third of a small batch's time.
        self._prepacked = weight.is_cpu and weight.dtype == torch.float32 and _has_onednn()
        if self._prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    @classmethod
    def load(
        cls, source: ModelSource, prefix: str, inputs: int, outputs: dict[str, int], *, bias: bool = False
    ) -> "Linear":
        """Projections of one input, stacked so that one product serves them all. `outputs` maps names to widths."""
        widths = {f"{prefix}.{name}": width for name, width in outputs.items()}
        weight = torch.cat([read_matrix(source, name, width, inputs) for name, width in widths.items()])
        if not bias:
            return cls(weight)
        biases = [
            source.weights.read(f"{name}.bias", (width,), source.dtype, std=0.1) for name, width in widths.items()
        ]
        return cls(weight, torch.cat(biases))

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise(hidden, self._weight, self._bias, "none", [], "")
        return F.linear(hidden, self._weight, self._bias)


def _has_onednn() -> bool:
    """These are the private operators that torch.compile uses, so a torch without them falls back."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return platform.machine() == "x86_64" and all(hasattr(torch.ops.mkldnn, name) for name in operators)
