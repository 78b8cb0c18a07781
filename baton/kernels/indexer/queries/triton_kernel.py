"""The Triton kernels and their launches."""

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.kv_cache.hadamard import hadamard
from baton.kernels.kv_cache.row_codecs import decode_rows, encode_rows
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.tail_rotation import rotate_lead, rotate_tail

_HEADS_AT_ONCE = 8  # of a program, so that even one token spreads over several multiprocessors


def index_queries_triton(
    queries: Tensor, rotary: Tensor | None, positions: Tensor, keys: Rows, lead: bool = False
) -> Tensor:
    tokens, heads, width = queries.shape
    prepared, rotated = queries.new_empty(queries.shape), 0 if rotary is None else rotary.shape[1]
    together = math.gcd(heads, _HEADS_AT_ONCE)
    _index_queries_kernel[tokens, heads // together](
        *(queries, rotary, positions, prepared, together, width, rotated, lead, keys.codec),
        enable_fp_fusion=False,
        **dependent_launch.options(queries.device),
    )
    return prepared


@triton.jit(do_not_specialize=["positions"])
def _index_queries_kernel(
    queries: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    prepared: tl.tensor,
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    LEAD: tl.constexpr,
    CODEC: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    release_then_await(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    first_head = (token * tl.num_programs(1) + tl.program_id(1)) * TOGETHER
    offsets = (first_head + tl.arange(0, TOGETHER)[:, None]) * WIDTH + tl.arange(0, WIDTH)
    rows, position = tl.load(queries + offsets).to(tl.float32), tl.load(positions + token)
    if rotary is not None and LEAD:
        rows = rotate_lead(rows, rotary, position, ROTATED)
    elif rotary is not None:
        rows = rotate_tail(rows, rotary, position, ROTATED, False)
    if CODEC[5]:
        rows = hadamard(rows)
    if CODEC[0] != 0:
        codes, scales = encode_rows(rows, CODEC)
        rows = decode_rows(codes, scales, CODEC)
    tl.store(prepared + offsets, rows)
