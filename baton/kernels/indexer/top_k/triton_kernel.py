"""The Triton kernels and their launches."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.hardware import COMPILED
from baton.kernels.indexer.top_k.histogram import BINS, BITS, MOST_WARPS, allocate_bins, histogram
from baton.kernels.indexer.top_k.operands import ROW_ALIGNMENT, Scores
from baton.kernels.sizes import cdiv, next_power_of_2

_GROUPS_PER_WARP = 64
_LEVELS = tl.constexpr(3)  # of maxima
_TREE_TILE = 4096
_TREE_PROGRAMS = 1024
_SCATTER = tl.constexpr("{ .reg .pred kept; setp.ne.u32 kept, $3, 0; @kept st.global.b32 [$1], $2; } // $0")


def top_k_triton(scores: Scores, k: int) -> Tensor:
    tokens, width = scores.values.shape
    tiles, early = cdiv(width, _TREE_TILE), dependent_launch.supported(scores.values.device)
    tree = Scores.empty(tokens, width // 7 + (_LEVELS.value + 1) * ROW_ALIGNMENT, scores.values.device).values
    best = scores.lengths.new_empty(tokens, k)
    # There must be a candidate for every thread, and room for the whole top level.
    groups = next_power_of_2(max(k, 4, cdiv(width, 8 ** (_LEVELS.value + 1))))
    operands = scores.values, width, scores.lengths, tree, tree.shape[1]
    _tree_kernel[(tokens, min(tiles, cdiv(_TREE_PROGRAMS, tokens)))](
        *operands, groups, _TREE_TILE, early, launch_pdl=early
    )
    warps = max(1, groups // _GROUPS_PER_WARP)
    size = {"num_warps": warps, "maxnreg": 64} if warps <= MOST_WARPS else {"num_warps": MOST_WARPS}
    _top_k_kernel[(tokens,)](*operands, best, k, groups, early, launch_pdl=early, **size)
    return best


@triton.jit
def _node_count(length: tl.tensor, level: tl.tensor) -> tl.tensor:
    return ((length - 1) >> (3 * level)) + 1


@triton.jit
def _level_start(length: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Levels lie one after another from level 1, each padded to 16 nodes."""
    sixteens = 0
    for lower in tl.static_range(1, _LEVELS):
        sixteens += tl.where(lower < level, tl.cdiv(_node_count(length, lower), 16), 0)
    return 16 * sixteens


@triton.jit
def _tree_kernel(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    lengths: tl.tensor,
    tree: tl.tensor,
    tree_stride: tl.tensor,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Builds only the levels that the walk needs: it starts at the first with at most 8 * GROUPS nodes."""
    token = tl.program_id(0).to(tl.int64)
    scores += token * scores_stride
    tree += token * tree_stride
    await_inputs(USE_PDL)
    length = tl.load(lengths + token)
    if length > 8 * GROUPS:
        for first in range(tl.program_id(1) * TILE, length, tl.num_programs(1) * TILE):
            members = first + tl.arange(0, TILE)
            values = tl.where(members < length, tl.load(scores + members, members < scores_stride), -float("inf"))
            _write_levels(tree, values, first, length, GROUPS, 1)


@triton.jit
def _write_levels(
    tree: tl.tensor, below: tl.tensor, first: tl.tensor, length: tl.tensor, GROUPS: tl.constexpr, LEVEL: tl.constexpr
) -> None:
    values = tl.max(below.reshape(below.shape[0] // 8, 8), 1)
    nodes, count = (first >> 3 * LEVEL) + tl.arange(0, values.shape[0]), _node_count(length, LEVEL)
    tl.store(tree + _level_start(length, LEVEL) + nodes, values, nodes < count)
    if LEVEL < _LEVELS:  # noqa: SIM102, as only this test is decided at compile time
        if count > 8 * GROUPS:
            _write_levels(tree, values, first, length, GROUPS, LEVEL + 1)


@triton.jit
def _top_k_kernel(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    lengths: tl.tensor,
    tree: tl.tensor,
    tree_stride: tl.tensor,
    best: tl.tensor,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    scores += token * scores_stride
    tree += token * tree_stride
    best += token * K
    lanes, bins = tl.arange(0, GROUPS), allocate_bins()
    await_inputs(USE_PDL)
    length = tl.load(lengths + token)
    if length <= K:
        tl.store(best + lanes, tl.where(lanes < length, lanes, -1), lanes < K)
    else:
        top = 0
        while _node_count(length, top) > 8 * GROUPS:
            top += 1
        candidates = tl.arange(0, 8 * GROUPS)
        for level in range(top, -1, -1):
            # The top level offers all its groups. Below it, `length` stands for a group that does not exist.
            ranks = candidates // 8
            groups = tl.load(best + ranks, (ranks < K) & (level < top), tl.where(level < top, length, ranks))
            nodes = tree + _level_start(length, level) if level > 0 else scores
            _keep_best(tl.multiple_of(nodes, 16), _node_count(length, level), groups, bins, best, K)
            tl.debug_barrier()


@triton.jit
def _keep_best(
    nodes: tl.tensor, count: tl.tensor, groups: tl.tensor, bins: tl.tensor, best: tl.tensor, K: tl.constexpr
) -> None:
    """Write the indices of the K best members of some groups of eight, in order. Each group is listed eight times."""
    firsts = tl.max_constancy(groups, 8) * 8
    members = tl.max_contiguous(tl.multiple_of(firsts + tl.arange(0, groups.shape[0]) % 8, 8), 8)
    values = tl.load(nodes + members, firsts < count)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    # Unsigned keys that fall as the floats rise. Absent members come last with the greatest key, and lose every tie.
    keys = tl.where(members < count, bits ^ (~bits >> 31 & 0x7FFFFFFF), -1).to(tl.uint32, bitcast=True)

    # Narrow the range [low, low + 2^shift) that holds the Kth key, until all of it is wanted or it is a single value.
    low, shift, wanted, whole = tl.full((), 0, tl.uint32), 32, K, 0
    while (shift > 0) & (whole == 0):
        shift = tl.maximum(shift - BITS, 0)
        digit, wanted, whole = _find_bin(histogram(bins, (keys - low) >> shift), wanted)
        low += digit.to(tl.uint32) << shift

    above, tied = keys < low, (keys - low) >> shift == 0
    counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16), 0)  # two running counts in one scan
    ties_so_far = counts >> 16
    places = (counts & 0xFFFF) + tl.minimum(ties_so_far, wanted) - 1
    _scatter(best + places, members, above | (tied & (ties_so_far <= wanted)))


@triton.jit
def _find_bin(counts: tl.tuple, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bin with the element of a rank from 1, its rank within that bin, and whether it is the bin's last."""
    totals = counts[0] + counts[1] + counts[2] + counts[3]
    remaining = rank - (tl.cumsum(totals, 0) - totals)
    found = tl.zeros_like(totals)
    for lane in tl.static_range(4):
        digits = 4 * tl.arange(0, BINS // 4) + lane
        found = tl.where(remaining > 0, digits << 20 | remaining << 1 | (remaining == counts[lane]), found)
        remaining -= counts[lane]
    packed = tl.max(found)  # the last bin that starts below the rank
    return packed >> 20, (packed & 0xFFFFF) >> 1, packed & 1


@triton.jit
def _scatter(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store int32 values from the threads that hold them, where `tl.store` would first convert their layout."""
    if COMPILED:
        operands = [pointers, values, mask.to(tl.int32)]
        tl.inline_asm_elementwise(_SCATTER, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)
    else:
        tl.store(pointers, values, mask)
