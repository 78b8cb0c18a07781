"""Drops the empty tiles that `sort_pairs` leaves, for kernels whose programs take tile after tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs


def compact_tiles(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The tiles that are not empty, and their number. Searching past the others would stall every program."""
    kept, count = torch.empty_like(tiles), tiles.new_empty(1)
    early = dependent_launch.supported(tiles.device)
    _compact_kernel[(1,)](tiles, len(tiles), kept, count, 1024, early, num_warps=8, launch_pdl=early)
    return kept, count


@triton.jit(do_not_specialize=["tile_count"])
def _compact_kernel(
    tiles: tl.tensor,
    tile_count: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    SCAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    total = 0
    for start in range(0, tile_count, SCAN):
        tile = start + tl.arange(0, SCAN)
        inside = tile < tile_count
        expert = tl.load(tiles + 4 * tile, inside)
        first, end = tl.load(tiles + 4 * tile + 1, inside, 0), tl.load(tiles + 4 * tile + 2, inside, 0)
        used = first < end
        places = kept + 4 * (total + tl.cumsum(used.to(tl.int32)) - 1)
        tl.store(places, expert, used)
        tl.store(places + 1, first, used)
        tl.store(places + 2, end, used)
        total += tl.sum(used.to(tl.int32))
    tl.store(count, total)
