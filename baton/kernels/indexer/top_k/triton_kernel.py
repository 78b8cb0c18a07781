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
    warps = min(max(1, groups // _GROUPS_PER_WARP), MOST_WARPS)
    _top_k_kernel[(tokens,)](
        *operands, best, k, groups, 32 * warps, early,
        num_warps=warps, maxnreg=64 if groups <= warps * _GROUPS_PER_WARP else None, launch_pdl=early,
    )  # fmt: skip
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
    THREADS: tl.constexpr,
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
        for level in tl.range(top, -1, -1, disable_licm=True):  # hoisted indices would spill
            nodes = tl.multiple_of(tree + _level_start(length, level) if level > 0 else scores, 16)
            _keep_best(nodes, _node_count(length, level), level == top, bins, best, K, 8 * GROUPS, THREADS)
            tl.debug_barrier()


@triton.jit
def _keep_best(
    nodes: tl.tensor,
    count: tl.tensor,
    is_top: tl.tensor,
    bins: tl.tensor,
    best: tl.tensor,
    K: tl.constexpr,
    ROOM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Write the indices of a level's K best nodes, in order. Below the top, only the children of `best` compete."""
    if 4 * THREADS < ROOM and 2 * count <= ROOM:
        _keep_best(nodes, count, is_top, bins, best, K, ROOM // 2, THREADS)
    else:
        # A warp takes a run of candidates, in rounds of four to a thread.
        WARP: tl.constexpr = 128 if ROOM >= 128 else ROOM
        WARPS: tl.constexpr = THREADS // 32
        lanes = tl.arange(0, ROOM)
        places = lanes // WARP % WARPS * (ROOM // WARPS) + lanes // (WARP * WARPS) * WARP + lanes % WARP
        ranks = tl.max_constancy(places // 8, 8)
        groups = tl.load(best + ranks, (ranks < K) & (is_top == 0), tl.where(is_top, ranks, count))
        firsts = tl.max_constancy(groups, 8) * 8
        members = tl.max_contiguous(tl.multiple_of(firsts + lanes % 8, 8), 8)
        bits = (tl.load(nodes + members, firsts < count) + 0.0).to(tl.int32, bitcast=True)  # the sum has no minus zero
        # Unsigned keys that fall as the floats rise. Absent members have the greatest key, and lose every tie.
        keys = tl.where(members < count, bits ^ (~bits >> 31 & 0x7FFFFFFF), -1).to(tl.uint32, bitcast=True)
        kept = _least(keys, members, bins, K)
        _scatter(best + _count_before(kept.to(tl.int32), WARPS, WARP), members, kept)


@triton.jit
def _least(keys: tl.tensor, members: tl.tensor, bins: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Marks the K least keys. Of equal ones, those of the first members win."""
    # Narrow the range [low, low + 2^shift) that holds the Kth key, until all of it is wanted.
    low, shift, wanted, whole = tl.full((), 0, tl.uint32), 32, K, 0
    while whole == 0:
        if shift == 0:  # only some of the keys that equal `low` are wanted, so rank those by member
            keys = tl.where(keys == low, members, tl.where(keys < low, -1, 1 << 30)).to(tl.uint32, bitcast=True) + 1
            low, shift, wanted = tl.full((), 0, tl.uint32), 32, K
        shift = tl.maximum(shift - BITS, 0)
        digit, wanted, whole = _find_bin(histogram(bins, (keys - low) >> shift), wanted)
        low += digit.to(tl.uint32) << shift
    return keys <= low + tl.cast((1 << shift) - 1, tl.uint32)


@triton.jit
def _count_before(marks: tl.tensor, WARPS: tl.constexpr, WARP: tl.constexpr) -> tl.tensor:
    """An exclusive running sum, warp by warp and round by round. Crossing warps is slow, so only one step does."""
    ROUNDS: tl.constexpr = marks.shape[0] // (WARPS * WARP)
    fours = marks.reshape(marks.shape[0] // 4, 4)
    own = tl.sum(fours, 1).reshape(ROUNDS, WARPS, WARP // 4)
    in_round = tl.cumsum(own, 2)
    rounds = tl.sum(own, 2, keep_dims=True).broadcast_to(own.shape)
    warps = tl.cumsum(tl.sum(own, 0).reshape(WARPS * WARP // 4), 0).reshape(WARPS, WARP // 4) - tl.sum(in_round, 0)
    before = warps + (tl.cumsum(rounds, 0) - rounds) + (in_round - own)
    return (before.reshape(fours.shape[0], 1) + tl.cumsum(fours, 1) - fours).reshape(marks.shape)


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
