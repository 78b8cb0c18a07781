"""The Triton kernels and their launches."""

import triton
import triton.language as tl

from baton.kernels.indexer.top_k import Scores
from baton.kernels.sizes import cdiv

_TILE_BLOCKS = 256
_PROGRAMS = 1024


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
