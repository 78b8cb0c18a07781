"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.sizes import cdiv

_TILE = 1024


def gated_silu_triton(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = empty_rows(gate_up, tokens, width)
    _gated_silu_kernel[(tokens * cdiv(width, _TILE),)](
        gate_up.contiguous(), out, WIDTH=width, TILE=_TILE, **dependent_launch.options(out.device)
    )
    return out


@triton.jit
def _gated_silu_kernel(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    release_then_await(USE_PDL)
    tiles = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    source = gate_up + token * 2 * WIDTH + columns
    gate = tl.load(source, columns < WIDTH, 0).to(tl.float32)
    up = tl.load(source + WIDTH, columns < WIDTH, 0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)
