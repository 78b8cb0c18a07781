"""Rotates the indexer's queries and rounds them to the format of its keys."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.hadamard import hadamard, hadamard_torch
from baton.kernels.row_codecs import decode_rows, encode_rows
from baton.kernels.row_formats import Rows, dequantise, quantise
from baton.kernels.tail_rotation import rotate_lead, rotate_lead_torch, rotate_tail, rotate_tail_torch


def index_queries(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows, lead: bool = False) -> Tensor:
    """Contiguous queries [T, heads, width], rotated and rounded, in their own dtype. `lead` is `store_rows`'s."""
    prepare = index_queries_triton if dispatch.runs_triton(queries) else index_queries_torch
    return prepare(queries, rotary, positions, keys, lead)


def index_queries_torch(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows, lead: bool = False) -> Tensor:
    rotated = (rotate_lead_torch if lead else rotate_tail_torch)(queries, rotary, positions)
    if keys.format is not None:
        rotated = hadamard_torch(rotated) if keys.format.hadamard else rotated
        rotated = dequantise(*quantise(rotated, keys.format), keys.format)
    return rotated.to(queries.dtype)


def index_queries_triton(queries: Tensor, rotary: Tensor, positions: Tensor, keys: Rows, lead: bool = False) -> Tensor:
    tokens, heads, width = queries.shape
    prepared = queries.new_empty(queries.shape)
    _index_queries_kernel[(tokens,)](
        queries, rotary, positions, prepared, heads, width, rotary.shape[1], lead, keys.codec, enable_fp_fusion=False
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
    LEAD: tl.constexpr,
    CODEC: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    offsets = (token * HEADS + tl.arange(0, HEADS)[:, None]) * WIDTH + tl.arange(0, WIDTH)
    rows, position = tl.load(queries + offsets).to(tl.float32), tl.load(positions + token)
    rows = rotate_lead(rows, rotary, position, ROTATED) if LEAD else rotate_tail(rows, rotary, position, ROTATED, False)
    if CODEC[5]:
        rows = hadamard(rows)
    if CODEC[0] != 0:
        codes, scales = encode_rows(rows, CODEC)
        rows = decode_rows(codes, scales, CODEC)
    tl.store(prepared + offsets, rows)
