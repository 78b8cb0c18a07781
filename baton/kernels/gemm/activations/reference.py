"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.gemm.activations.operands import E4M3_MAX, LEAST_PEAK, Rows


def quantise_torch(x: Tensor, groups: int = 1) -> Rows:
    grouped = x.float().unflatten(1, (groups, -1))
    least = grouped.abs().amax(2).clamp(min=LEAST_PEAK.value) * (1 / E4M3_MAX.value)
    scales = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return Rows((grouped / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn), scales, x.dtype)


def swiglu_torch(both: Tensor, limit: float, *, rounded: bool) -> Rows:
    gate, up = both.float().chunk(2, 1)
    middle = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    return quantise_torch(middle)._replace(dtype=both.dtype) if rounded else Rows.unrounded(middle.to(both.dtype))
