"""Sorts (token, expert) pairs by expert, into tiles that each read one expert's weights."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.sizes import cdiv, next_power_of_2


def _tiling(pairs: int) -> tuple[int, int, int]:
    """The pairs in a program's span, the counts that it reads at a time, and its warps.

    A program's atomic additions take turns, which favours short spans. But each program reads every span's counts.
    """
    if pairs <= 1024:
        return max(256, next_power_of_2(pairs)), 1, 8
    return (128, 4096, 4) if pairs <= 16384 else (1024, 8192, 8)


def pairs_by_expert(chosen: Tensor, experts: int) -> list[tuple[int, Tensor]]:
    """The reference of `sort_pairs`: each expert that is visited, with its pairs."""
    ids, order = chosen.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    return [(expert, pairs) for expert, pairs in zip(used, order.split(counts), strict=True) if expert < experts]


def sort_pairs(chosen: Tensor, experts: int, tile: int) -> tuple[Tensor, Tensor]:
    """The pairs by expert, and tiles [n, 4] of that order: expert, first, end, and the number of tiles in use.

    An expert's pairs come in any order, and its tiles all have the end of its last. The tiles in use come first, and
    the others are empty. The last one's end is the number of pairs that are served.
    """
    pairs, bins = chosen.numel(), next_power_of_2(experts)
    order, tiles = chosen.new_empty(pairs), chosen.new_empty(min(pairs, pairs // tile + experts), 4)
    # Rounded up to a power of two of tokens, so that warming those up compiles every variant.
    most = next_power_of_2(len(chosen)) * chosen.shape[1]
    span, read, warps = _tiling(most)
    ranks, counts = chosen.new_empty(pairs) if most > span else None, chosen.new_empty(cdiv(pairs, span), bins)
    operands = chosen.contiguous(), counts, ranks, pairs, experts, bins, span
    options = dependent_launch.options(chosen.device) | {"num_warps": warps}
    if ranks is not None:
        _rank_kernel[(len(counts),)](*operands, **options)
    sort_pairs_kernel[(len(counts),)](*operands, order, tiles, len(tiles), tile, cdiv(read, bins), **options)
    return order, tiles


@triton.jit
def _load_ids(chosen: tl.tensor, pair_count: tl.tensor, EXPERTS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    pairs = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    return pairs, tl.load(chosen + pairs, pairs < pair_count, EXPERTS)


@triton.jit
def _rank(ids: tl.tensor, counts: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    """Counts this span's pairs of each expert, and numbers them."""
    counts += tl.program_id(0) * BINS
    tl.store(counts + tl.arange(0, BINS), 0)
    tl.debug_barrier()
    return tl.atomic_add(counts + ids, 1, ids < EXPERTS, sem="relaxed")


@triton.jit(do_not_specialize=["pair_count"])
def _rank_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    pair_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    SPAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    pairs, ids = _load_ids(chosen, pair_count, EXPERTS, SPAN)
    tl.store(ranks + pairs, _rank(ids, counts, EXPERTS, BINS), ids < EXPERTS)


@triton.jit(do_not_specialize=["pair_count", "tile_count"])
def sort_pairs_kernel(
    chosen: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    pair_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    SPAN: tl.constexpr,
    order: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    TILE: tl.constexpr,
    READ_SPANS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Places a span's pairs, and writes the tiles that they begin. A lone span needs no `ranks` from another kernel."""
    await_inputs(USE_PDL)
    pairs, ids = _load_ids(chosen, pair_count, EXPERTS, SPAN)
    is_served = ids < EXPERTS
    if ranks is None:
        rank = _rank(ids, counts, EXPERTS, BINS)
        tl.debug_barrier()
    else:
        rank = tl.load(ranks + pairs, is_served, 0)
    # The loop is a `while` because Triton 3.6's interpreter takes no run-time `range` under NumPy 2.4.
    earlier, totals, start = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32), 0
    while start < tl.num_programs(0):
        spans = start + tl.arange(0, READ_SPANS)[:, None]
        cells = counts + spans * BINS + tl.arange(0, BINS)[None, :]
        read = tl.load(cells, spans < tl.num_programs(0), 0, cache_modifier=".cg")
        earlier += tl.sum(tl.where(spans < tl.program_id(0), read, 0), 0)
        totals += tl.sum(read, 0)
        start += READ_SPANS

    ids, tile_counts = tl.where(is_served, ids, 0), tl.cdiv(totals, TILE)
    if ranks is not None:
        rank += tl.gather(earlier, ids, 0)
    ends, served, used = tl.cumsum(totals), tl.sum(totals), tl.sum(tile_counts)
    places = tl.gather(ends - totals, ids, 0) + rank
    begun = tl.gather(tl.cumsum(tile_counts) - tile_counts, ids, 0) + rank // TILE
    tl.store(order + places, pairs, is_served)
    _store_tiles(tiles + 4 * begun, (ids, places, tl.gather(ends, ids, 0), used), is_served & (rank % TILE == 0))
    _store_tiles(tiles + 4 * pairs, (0, served, served, used), (pairs >= used) & (pairs < tile_count))


@triton.jit
def _store_tiles(tiles: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(4):
        tl.store(tiles + field, fields[field], mask)
