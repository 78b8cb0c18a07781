"""Float32 products on a CPU. A BLAS repacks the weight on every call, which is a third of a small batch's time."""

import functools
import platform

import torch
from torch import Tensor

_TYPICAL_ROWS = 16  # a hint for the choice of layout; any number of rows works
_LEAST_WEIGHTS = 1 << 18  # a BLAS is faster below this, and compiles nothing for each new number of rows


def takes(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS and _is_available()


def prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` may be prepacked."""
    return torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], "")


@functools.cache
def _is_available() -> bool:
    """These are the private operators that torch.compile uses, so a torch without them falls back."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    return platform.machine() == "x86_64" and all(hasattr(torch.ops.mkldnn, name) for name in operators)
