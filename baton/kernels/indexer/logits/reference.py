"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.indexer.top_k import Scores
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages

_REFERENCE_PRODUCTS = 1 << 20


def index_logits_torch(queries: Tensor, weights: Tensor, keys: Rows, pages: Pages, ratio: int, longest: int) -> Scores:
    values = Scores.empty(len(queries), longest, queries.device).values
    lengths = (pages.positions + 1) // ratio
    stop = 0
    for run in pages.sequences.unique_consecutive(return_counts=True)[1].tolist():
        start, stop = stop, stop + run
        length = int(lengths[stop - 1])
        indices = torch.arange(length, device=queries.device)[None]
        rows = keys.read(pages.of_tokens(slice(start, start + 1)).slots(indices)[0])
        step = max(1, _REFERENCE_PRODUCTS // max(1, length * queries.shape[1]))
        for first in range(start, stop, step):
            tokens = slice(first, min(first + step, stop))
            products = (queries[tokens].float() @ rows.T).relu_()
            values[tokens, :length] = (weights[tokens, None].float() @ products)[:, 0]
    return Scores(values, lengths)


def pool_logits_torch(
    queries: Tensor, weights: Tensor, keys: Rows, pages: Pages, ratio: int, pool: Tensor, pool_block: int
) -> Scores:
    # One product for a whole sequence is quicker in torch than gathering each token's keys.
    every = index_logits_torch(queries, weights, keys, pages, ratio, (int(pages.positions.max()) + 1) // ratio)
    indices = (pool[:, :, None] * pool_block + torch.arange(pool_block, device=pool.device)).flatten(1)
    visible = (indices >= 0) & (indices < every.lengths[:, None])
    values = Scores.empty(len(queries), indices.shape[1], queries.device).values
    values[:, : indices.shape[1]] = every.values.gather(1, indices * visible)
    return Scores(values, visible.sum(1, dtype=torch.int32))
