"""Rotary embedding of a row's last channels, taken as adjacent pairs. Other kernels fuse it.

The `lead` functions rotate the first channels instead, and pair the two halves of those.
A table is float32 [positions, rotated width], holding each pair's cosine and then its sine.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotation_table(frequencies: Tensor, length: int) -> Tensor:
    angles = torch.arange(length, dtype=torch.float32, device=frequencies.device)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(1)


def rotate_tail_torch(x: Tensor, table: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
    """A float32 copy of x [T, heads, width], turned to its positions or back from them."""
    turns = table[positions][:, None]
    cos, sin = turns[..., 0::2], -turns[..., 1::2] if inverse else turns[..., 1::2]
    rotated = x.to(torch.float32, copy=True)
    first, second = rotated[..., -table.shape[1] :: 2], rotated[..., 1 - table.shape[1] :: 2]
    first[:], second[:] = first * cos - second * sin, first * sin + second * cos
    return rotated


def rotate_lead_torch(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    turns, half = table[positions][:, None], table.shape[1] // 2
    cos, sin = turns[..., 0::2], turns[..., 1::2]
    first, second, rest = x.float().tensor_split([half, 2 * half], -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1)


@triton.jit
def rotate_lead(rows: tl.tensor, table: tl.tensor, position: tl.tensor, ROTATED: tl.constexpr) -> tl.tensor:
    RUNS: tl.constexpr = rows.shape[1] // ROTATED
    turns = table + position.to(tl.int64) * ROTATED + 2 * tl.arange(0, ROTATED // 2)[None, None, :]
    cos, sin = tl.load(turns), tl.load(turns + 1)
    leading = tl.arange(0, RUNS)[None, :, None] == 0
    first, second = tl.split(tl.permute(tl.reshape(rows, (rows.shape[0], RUNS, 2, ROTATED // 2)), (0, 1, 3, 2)))
    new_first = tl.where(leading, first * cos - second * sin, first)
    new_second = tl.where(leading, first * sin + second * cos, second)
    return tl.reshape(tl.permute(tl.join(new_first, new_second), (0, 1, 3, 2)), rows.shape)


@triton.jit
def rotate_tail(
    rows: tl.tensor, table: tl.tensor, position: tl.tensor, ROTATED: tl.constexpr, INVERSE: tl.constexpr
) -> tl.tensor:
    """Float32 rows [N, width], all turned by one position."""
    WIDTH: tl.constexpr = rows.shape[1]
    columns = 2 * tl.arange(0, WIDTH // 2)[None, :] - (WIDTH - ROTATED)
    turns = table + position.to(tl.int64) * ROTATED + columns
    cos, sin = tl.load(turns, columns >= 0, 1.0), tl.load(turns + 1, columns >= 0, 0.0)
    if INVERSE:
        sin = -sin
    first, second = tl.split(tl.reshape(rows, (rows.shape[0], WIDTH // 2, 2)))
    new_first = tl.where(columns >= 0, first * cos - second * sin, first)
    new_second = tl.where(columns >= 0, first * sin + second * cos, second)
    return tl.reshape(tl.join(new_first, new_second), rows.shape)
