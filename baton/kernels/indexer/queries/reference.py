"""The reference in plain torch, which also serves on a CPU."""

from torch import Tensor

from baton.kernels.kv_cache.hadamard import hadamard_torch
from baton.kernels.kv_cache.row_formats import Rows, dequantise, quantise
from baton.kernels.kv_cache.tail_rotation import rotate_lead_torch, rotate_tail_torch


def index_queries_torch(
    queries: Tensor, rotary: Tensor | None, positions: Tensor, keys: Rows, lead: bool = False
) -> Tensor:
    rotate = rotate_lead_torch if lead else rotate_tail_torch
    rotated = queries.float() if rotary is None else rotate(queries, rotary, positions)
    if keys.format is not None:
        rotated = hadamard_torch(rotated) if keys.format.hadamard else rotated
        rotated = dequantise(*quantise(rotated, keys.format), keys.format)
    return rotated.to(queries.dtype)
