"""Scores blocks of rows for the candidate pool."""

import torch
import triton
import triton.language as tl

from baton.kernels import dispatch
from baton.kernels.sizes import cdiv
from baton.kernels.top_k import Scores

_TILE_BLOCKS = 256
_PROGRAMS = 1024


def block_scores(scores: Scores, block: int) -> Scores:
    """Each block's best score. A row's last block gets infinity, so that it is always kept."""
    return (block_scores_triton if dispatch.runs_triton(scores.values) else block_scores_torch)(scores, block)


def block_scores_torch(scores: Scores, block: int) -> Scores:
    tokens, width = scores.values.shape
    blocks = Scores.empty(tokens, cdiv(width, block), scores.values.device)
    values = torch.nn.functional.pad(scores.masked(), (0, blocks.values.shape[1] * block - width), value=-torch.inf)
    lengths = (scores.lengths + block - 1) // block
    last = torch.arange(blocks.values.shape[1], device=values.device) == lengths[:, None] - 1
    return Scores(values.unflatten(1, (-1, block)).amax(2).masked_fill(last, torch.inf), lengths)


def block_scores_triton(scores: Scores, block: int) -> Scores:
    tokens, width = scores.values.shape
    blocks = Scores.empty(tokens, cdiv(width, block), scores.values.device)
    programs = min(cdiv(blocks.values.shape[1], _TILE_BLOCKS), cdiv(_PROGRAMS, tokens))
    _block_scores_kernel[(tokens, programs)](
        scores.values, width, scores.lengths, blocks.values, blocks.values.shape[1], blocks.lengths, block, _TILE_BLOCKS
    )
    return blocks


@triton.jit
def _block_scores_kernel(
    scores: tl.tensor,
    scores_stride: tl.tensor,
    lengths: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    block_counts: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    count = tl.cdiv(tl.load(lengths + token), BLOCK)
    tl.store(block_counts + token, count, tl.program_id(1) == 0)
    for first in range(tl.program_id(1) * TILE, count, tl.num_programs(1) * TILE):
        blocks = first + tl.arange(0, TILE)
        members = token * scores_stride + blocks[:, None] * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(scores + members, blocks[:, None] < count - 1, float("inf"))
        tl.store(maxima + token * maxima_stride + blocks, tl.max(values, 1), blocks < count)
