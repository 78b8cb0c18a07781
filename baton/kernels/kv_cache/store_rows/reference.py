"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.kv_cache.hadamard import hadamard_torch
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.tail_rotation import rotate_lead_torch, rotate_tail_torch
from baton.kernels.norm.rms.reference import rms_norm_torch


def store_rows_torch(
    x: Tensor,
    gain: Tensor | None,
    eps: float,
    rotary: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    ratio: int,
    rows: Rows,
    *,
    spacing: int = 1,
    lead: bool = False,
) -> None:
    if ratio > 1:
        ends = (positions + 1) % ratio == 0
        x, positions, slots = x[ends], positions[ends] + 1 - ratio, slots[ends] // (ratio // spacing)
    if gain is not None:
        x = rms_norm_torch(x.to(torch.float32), gain, eps)
    if rotary is not None:
        x = (rotate_lead_torch if lead else rotate_tail_torch)(x[:, None], rotary, positions)[:, 0]
    rows.write(slots, hadamard_torch(x.float()) if rows.format and rows.format.hadamard else x)
