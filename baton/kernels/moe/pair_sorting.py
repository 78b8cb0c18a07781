"""Sorts (token, expert) pairs by expert, into tiles that each read one expert's weights."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs


def pairs_by_expert(chosen: Tensor, experts: int) -> list[tuple[int, Tensor]]:
    """The reference of `sort_pairs`: each expert that is visited, with its pairs."""
    ids, order = chosen.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    return [(expert, pairs) for expert, pairs in zip(used, order.split(counts), strict=True) if expert < experts]


def sort_pairs(chosen: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor]:
    """The pairs in order of expert, and tiles [n, 4] of that order: expert, first and end.

    Some tiles are empty. The last one's end is the number of pairs that are served.
    """
    pairs, early = chosen.numel(), dependent_launch.supported(chosen.device)
    order, tiles = chosen.new_empty(pairs), chosen.new_empty(pairs // tile + min(experts, pairs), 4)
    scan, warps = (512, 4) if len(chosen) <= 64 else (4096, 16)
    sort_pairs_kernel[(experts,)](
        chosen.contiguous(), order, tiles, pairs, tile, scan, early, num_warps=warps, launch_pdl=early
    )
    return order, tiles


@triton.jit(do_not_specialize=["pair_count"])
def sort_pairs_kernel(
    chosen: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pair_count: tl.tensor,
    TILE: tl.constexpr,
    SCAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs in `order`, and its tiles as (expert, first, end) of that list."""
    expert, lanes = tl.program_id(0), tl.arange(0, SCAN)
    await_inputs(USE_PDL)
    # The loops are `while` because Triton 3.6's interpreter takes no run-time `range` under NumPy 2.4.
    earlier, start = tl.zeros((SCAN,), tl.int32), 0
    while start < pair_count:
        earlier += (tl.load(chosen + start + lanes, start + lanes < pair_count, expert) < expert).to(tl.int32)
        start += SCAN
    first = tl.sum(earlier)
    end, start = first, 0
    while start < pair_count:
        mine = (tl.load(chosen + start + lanes, start + lanes < pair_count, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine) - 1, start + lanes, mine != 0)
        end += tl.sum(mine)
        start += SCAN

    # Earlier experts have at most one partial tile each. Leaving room for that needs no result from their programs;
    # the spare tiles come out empty. So do those left by pairs that are not served, which the last program writes.
    first_tile = first // TILE + tl.minimum(expert, first)
    reach = tl.where(expert == tl.num_programs(0) - 1, pair_count, end)
    end_tile = reach // TILE + tl.minimum(expert + 1, reach)
    start = first_tile
    while start < end_tile:
        tile = start + lanes
        tl.store(tiles + 4 * tile, expert, tile < end_tile)
        tl.store(tiles + 4 * tile + 1, first + (tile - first_tile) * TILE, tile < end_tile)
        tl.store(tiles + 4 * tile + 2, end, tile < end_tile)
        start += SCAN
