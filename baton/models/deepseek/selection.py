"""The lightning indexer's search: each token's best rows, by the scores of their index keys."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.indexer.block_scores import block_scores
from baton.kernels.indexer.logits import index_logits, pool_logits
from baton.kernels.indexer.top_k import top_k
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages, selected_slots
from baton.models.batch import Batch

SCORES_AT_ONCE = 1 << 27  # tokens are scored in tiles, so that working memory stays near 0.7 GB at any context


@dataclass(frozen=True)
class Selection:
    """Int32 lists for each token, ascending and padded with -1."""

    rows: Tensor  # [T, index_topk], numbered within the sequence
    slots: Tensor  # the same rows in the cache
    pool: Tensor | None  # [T, candidate_topk_blocks]; None before the candidate source, or if nothing can be left out


class Search(NamedTuple):
    top_k: int
    ratio: int  # tokens to a row
    skips_first: bool = False  # row 0 is never selected, and leaves a hole at the head of a short list
    pool_block: int = 1  # rows to a block of a pool
    pool_blocks: int = 0  # if set, also choose this many blocks as a pool for later searches


def select_rows(
    search: Search, queries: Tensor, weights: Tensor, keys: Rows, pages: Pages, batch: Batch, pool: Tensor | None = None
) -> Selection:
    """Select from the rows of `pool`, if there is one. `queries` come from `index_queries`.

    Scores only rank, so `weights` may lack a constant factor.
    """
    block, ratio = search.pool_block, search.ratio
    longest = batch.max_context // ratio if pool is None else pool.shape[1] * block
    tile = max(16, SCORES_AT_ONCE // max(1, longest) // 16 * 16)  # slices stay aligned, so nothing recompiles
    chosen, new_pool = [], []
    for first in range(0, len(queries), tile):
        tokens = slice(first, first + tile)
        operands = queries[tokens], weights[tokens], keys, pages.of_tokens(tokens), ratio
        if pool is None:
            scores = index_logits(*operands, longest, batch.max_query == 1 or batch.is_decode, rounded=True)
        else:
            scores = pool_logits(*operands, pool[tokens], block, rounded=True)
        if search.skips_first:
            scores.values[:, 0].fill_(-torch.inf)
        chosen.append(top_k(scores, search.top_k))
        if 0 < search.pool_blocks * block < longest:
            new_pool.append(top_k(block_scores(scores, block), search.pool_blocks))
        del scores  # otherwise two tiles' scores would be in memory at once
    best = _joined(chosen)
    rows, slots = selected_slots(pages, best.masked_fill_(best == 0, -1) if search.skips_first else best, pool, block)
    return Selection(rows, slots, _joined(new_pool) if new_pool else pool)


def _joined(tiles: list[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles)
