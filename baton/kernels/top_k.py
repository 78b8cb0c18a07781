"""Deterministic top-k over ragged rows.

The k best scores lie in the k groups with the best maxima, ties included. So the kernel builds a tree of maxima, eight
to a node, and walks down it, never holding more than 8k candidates: any length takes one read of the row.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch

_ROW_ALIGNMENT = 16
_GROUPS_PER_WARP = 64


@dataclass(frozen=True)
class Scores:
    """Row t holds `lengths[t]` scores, followed by anything."""

    values: Tensor  # float32 [T, a multiple of 16]
    lengths: Tensor  # int32 [T]

    @staticmethod
    def empty(tokens: int, longest: int, device: torch.device) -> "Scores":
        width = triton.cdiv(max(1, longest), _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        values = torch.empty(tokens, width, dtype=torch.float32, device=device)
        return Scores(values, torch.empty(tokens, dtype=torch.int32, device=device))

    def masked(self) -> Tensor:
        """The values, with minus infinity past each row's length."""
        columns = torch.arange(self.values.shape[1], device=self.values.device)
        return self.values.masked_fill(columns >= self.lengths[:, None], -torch.inf)


def top_k(scores: Scores, k: int) -> Tensor:
    """Int32 [T, k]: the indices of each row's best scores in ascending order, then -1. The lowest index wins a tie."""
    return (top_k_triton if dispatch.runs_triton(scores.values) else top_k_torch)(scores, k)


def top_k_torch(scores: Scores, k: int) -> Tensor:
    values = scores.masked()
    values = torch.nn.functional.pad(values, (0, max(0, k - values.shape[1])), value=-torch.inf)
    best = values.sort(dim=1, descending=True, stable=True).indices[:, :k].sort(dim=1).values.int()
    return torch.where(best < scores.lengths[:, None], best, -1)


def top_k_triton(scores: Scores, k: int) -> Tensor:
    tokens, width = scores.values.shape
    tree = Scores.empty(tokens, width // 7 + 16 * _ROW_ALIGNMENT, scores.values.device).values  # levels are padded
    best = scores.lengths.new_empty(tokens, k)
    groups = triton.next_power_of_2(k)
    warps = min(16, max(1, groups // _GROUPS_PER_WARP))
    _top_k_kernel[(tokens,)](
        scores.values, width, scores.lengths, tree, tree.shape[1], best, k, groups, 256 * warps, num_warps=warps
    )
    return best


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
    SWEEP_GROUPS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + token)
    scores += token * scores_stride
    tree += token * tree_stride
    best += token * K
    lanes = tl.arange(0, GROUPS)
    if length <= K:
        tl.store(best + lanes, tl.where(lanes < length, lanes, -1), lanes < K)
    else:
        nodes, count, level = scores, length, 0
        while count > 8 * GROUPS:
            for first in range(0, count, 8 * SWEEP_GROUPS):
                swept = first // 8 + tl.arange(0, SWEEP_GROUPS)
                members = swept[:, None] * 8 + tl.arange(0, 8)
                values = tl.where(members < count, tl.load(nodes + members, swept[:, None] * 8 < count), -float("inf"))
                tl.store(tree + swept, tl.max(values, 1), swept * 8 < count)
            tl.debug_barrier()
            nodes, count, level = tree, tl.cdiv(count, 8), level + 1
            tree += tl.cdiv(count, 16) * 16

        groups = lanes
        while level >= 0:
            _keep_best(nodes, count, groups, best, K)
            tl.debug_barrier()
            groups = tl.load(best + lanes, lanes < K, length, volatile=True)
            level -= 1
            count = ((length - 1) >> (3 * tl.maximum(level, 0))) + 1
            nodes = nodes - tl.cdiv(count, 16) * 16 if level > 0 else scores


@triton.jit
def _keep_best(nodes: tl.tensor, count: tl.tensor, groups: tl.tensor, best: tl.tensor, K: tl.constexpr) -> None:
    """Write the indices of the K best members of the given groups of eight, in order."""
    members = groups[:, None] * 8 + tl.arange(0, 8)
    values = tl.load(nodes + members, groups[:, None] * 8 < count)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    # Unsigned keys that sort as the floats do. Absent members come last and get the least key, so they lose every tie.
    keys = tl.where(members < count, bits ^ (bits >> 31 | -0x80000000), 0).to(tl.uint32, bitcast=True)
    keys, members = tl.ravel(keys), tl.ravel(members)

    # Find the Kth key a bit at a time, stopping once a prefix separates exactly K.
    bound, bit, reached = tl.full((), 0, tl.uint32), tl.full((), 0x80000000, tl.uint32), K + 1
    while (bit != 0) & (reached != K):
        passing = tl.sum((keys >= (bound | bit)).to(tl.int32))
        bound = tl.where(passing >= K, bound | bit, bound)
        reached = tl.where(passing >= K, passing, reached)
        bit >>= 1

    above, tied = keys > bound, keys == bound
    places_for_ties = K - tl.sum(above.to(tl.int32))
    counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16), 0)  # two running counts in one scan
    ties_so_far = counts >> 16
    places = (counts & 0xFFFF) + tl.minimum(ties_so_far, places_for_ties) - 1
    tl.store(best + places, members, above | (tied & (ties_so_far <= places_for_ties)))
