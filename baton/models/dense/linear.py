"""Unquantised projections."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.models.base import ModelSource

_TYPICAL_ROWS = 16  # a hint for oneDNN's choice of layout; any number of rows works


class FusedLinear:
    """Projections of one input, stacked so that a single product serves them all. `outputs` maps names to widths."""

    def __init__(self, source: ModelSource, prefix: str, inputs: int, outputs: dict[str, int], *, bias: bool) -> None:
        def stack(kind: str, shape: tuple[int, ...], std: float) -> Tensor:
            names = {f"{prefix}.{name}.{kind}": width for name, width in outputs.items()}
            return torch.cat(
                [source.weights.read(name, (names[name], *shape), source.dtype, std=std) for name in names]
            )

        self._weight = stack("weight", (inputs,), inputs**-0.5)
        self._bias = stack("bias", (), 0.1) if bias else None
        # A BLAS repacks the weight on every call, which is a third of a small batch's time.
        self._prepacked = source.device.type == "cpu" and source.dtype == torch.float32 and _has_onednn()
        if self._prepacked:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _TYPICAL_ROWS)

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise(hidden, self._weight, self._bias, "none", [], "")
        return F.linear(hidden, self._weight, self._bias)


def _has_onednn() -> bool:
    """These are the private operators that torch.compile uses, so a torch without them falls back."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return platform.machine() == "x86_64" and all(hasattr(torch.ops.mkldnn, name) for name in operators)
