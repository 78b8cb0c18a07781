"""Rotates the indexer's queries and rounds them to the format of its keys."""

from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.indexer.queries.reference import index_queries_torch
from baton.kernels.indexer.queries.triton_kernel import index_queries_triton
from baton.kernels.kv_cache.row_formats import Rows

__all__ = ["index_queries"]


def index_queries(queries: Tensor, rotary: Tensor | None, positions: Tensor, keys: Rows, lead: bool = False) -> Tensor:
    """Contiguous queries [T, heads, width], rotated and rounded, in their own dtype.

    `rotary` and `lead` are as in `store_rows`.
    """
    prepare = index_queries_triton if dispatch.runs_triton(queries) else index_queries_torch
    return prepare(queries, rotary, positions, keys, lead)
