"""The indexer's scores: for each token and visible key, a weighted sum over heads of rectified products.

`queries` is [T, heads, width] and `weights` [T, heads], both contiguous. A token at position p sees the first
(p + 1) // ratio keys of its sequence. Work follows the positions; `longest` only sizes the result. `rounded`
promises queries in the keys' format, as `index_queries` leaves them, which FP8 tensor cores can take.
"""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.indexer.logits.reference import index_logits_torch, pool_logits_torch
from baton.kernels.indexer.logits.triton_kernel import index_logits_triton, pool_logits_triton
from baton.kernels.indexer.top_k import Scores
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages

__all__ = ["index_logits", "pool_logits"]


def index_logits(
    queries: Tensor,
    weights: Tensor,
    keys: Rows,
    pages: Pages,
    ratio: int,
    longest: int,
    one_each: bool,
    rounded: bool = False,
) -> Scores:
    """Score every visible key. `one_each` scores tokens one by one, which is quicker if few share a sequence."""
    if dispatch.runs_triton(queries):
        return index_logits_triton(queries, weights, keys, pages, ratio, longest, one_each, rounded)
    return index_logits_torch(queries, weights, keys, pages, ratio, longest)


def pool_logits(
    queries: Tensor,
    weights: Tensor,
    keys: Rows,
    pages: Pages,
    ratio: int,
    pool: Tensor,
    pool_block: int,
    rounded: bool = False,
) -> Scores:
    """Score the visible keys in each token's blocks `pool` [T, blocks], which ascend and include the newest."""
    if dispatch.runs_triton(queries):
        return pool_logits_triton(queries, weights, keys, pages, ratio, pool, pool_block, rounded)
    return pool_logits_torch(queries, weights, keys, pages, ratio, pool, pool_block)
