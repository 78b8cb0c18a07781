"""Rotates the indexer's queries and rounds them to the format of its keys."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.row_codecs import decode_rows, encode_rows
from baton.kernels.row_formats import Rows, dequantise, quantise
from baton.kernels.tail_rotation import rotate_tail, rotate_tail_torch


def index_queries(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows) -> Tensor:
    """Contiguous queries [T, heads, width], rotated and rounded, in their own dtype."""
    prepare = index_queries_triton if dispatch.runs_triton(queries) else index_queries_torch
    return prepare(queries, rotary, positions, keys)


def index_queries_torch(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows) -> Tensor:
    rotated = rotate_tail_torch(queries, rotary, positions)
    if keys.format is not None:
        rotated = dequantise(*quantise(rotated, keys.format), keys.format)
    return rotated.to(queries.dtype)


def index_queries_triton(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows) -> Tensor:
    tokens, heads, width = queries.shape
    prepared = queries.new_empty(queries.shape)
    _index_queries_kernel[(tokens,)](
        queries, rotary, positions, prepared, heads, width, rotary.shape[1], keys.codec, enable_fp_fusion=False
    )
    return prepared


@triton.jit(do_not_specialize=["positions"])
def _index_queries_kernel(
    queries: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    prepared: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    offsets = (token * HEADS + tl.arange(0, HEADS)[:, None]) * WIDTH + tl.arange(0, WIDTH)
    rows = rotate_tail(tl.load(queries + offsets).to(tl.float32), rotary, tl.load(positions + token), ROTATED, False)
    if CODEC[0] != 0:
        codes, scales = encode_rows(rows, CODEC)
        rows = decode_rows(codes, scales, CODEC)
    tl.store(prepared + offsets, rows)
