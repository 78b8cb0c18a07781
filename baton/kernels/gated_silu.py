"""SiLU(gate) * up, for a fused gate and up projection."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sizes import cdiv

_TILE = 1024


def gated_silu(gate_up: Tensor) -> Tensor:
    """[T, 2 * width], gate first, to [T, width]. Computed in float32 and rounded once."""
    return (gated_silu_triton if dispatch.runs_triton(gate_up) else gated_silu_torch)(gate_up)


def gated_silu_torch(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def gated_silu_triton(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _gated_silu_kernel[(tokens * cdiv(width, _TILE),)](gate_up.contiguous(), out, WIDTH=width, TILE=_TILE)
    return out


@triton.jit
def _gated_silu_kernel(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    tiles = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    source = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(source, columns < WIDTH, 0).to(tl.float32)
    up = tl.load(source + WIDTH, columns < WIDTH, 0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)
