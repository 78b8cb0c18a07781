"""Tile sizes and launches for the paged attention kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.attention.paged import hopper_decode, hopper_prefill
from baton.kernels.attention.paged.operands import PagedSequences
from baton.kernels.attention.paged.triton_kernel import Shape, decode_kernel, merge_kernel, prefill_kernel
from baton.kernels.attention.segments import LOG2_E, segment_count, segment_storage
from baton.kernels.gemm.spare_rows import empty_rows
from baton.kernels.sizes import next_power_of_2

_MIN_SPLITS = 3  # so that one long sequence in a large batch does not finish alone
_DECODE_PROGRAMS = 1024  # enough to fill the largest GPUs about twice
_MAX_DECODE_ROWS = 64  # a stream with more (token, head) pairs in a group is served as a prefill
_HOPPER_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    rows: int  # (token, head) pairs; decode raises it to hold a whole group
    warps: int
    stages: int  # pipeline stages; the block-table lookup uses half, so loads overlap arithmetic only from 5 up


def key_tile(queries: Tensor, keys: Tensor) -> int:
    """The keys in one step of the softmax. Every kernel must take the same number, or their bits would differ."""
    head_dim = queries.shape[2]
    if _suits_hopper(queries, keys):
        return hopper_prefill.TILINGS[head_dim].keys
    if queries.dtype == torch.float32:
        return 32 if head_dim <= 128 else 16
    return 64 if head_dim <= 128 and hardware.shared_bytes(queries.device) >= _HOPPER_SHARED_BYTES else 32


def decode_tiling(queries: Tensor, programs: int) -> Tiling:
    """Where programs are many, several on a multiprocessor hide each other's loads better than deep pipelines do."""
    if queries.dtype == torch.float32:
        return Tiling(16, 8, 2)
    return Tiling(16, 4, 5 if programs < 32 else 2)


def prefill_tiling(shape: Shape, queries: Tensor) -> Tiling:
    if queries.dtype == torch.float32:
        return Tiling(32 if shape.lanes <= 128 else 16, 8, 2)
    if hardware.shared_bytes(queries.device) < _HOPPER_SHARED_BYTES:
        return Tiling(64, 4, 5 if shape.lanes <= 128 else 3)
    return Tiling(128, 8, 5)


def _stages(tiling: Tiling, queries: Tensor, keys: Tensor) -> int:
    """For Blackwell, Triton fails to pipeline a loop that has `in_plain_order` before its first product."""
    return 1 if keys.dtype != queries.dtype and hardware.capability(queries.device) >= (10, 0) else tiling.stages


def _suits_hopper(queries: Tensor, keys: Tensor) -> bool:
    return queries.shape[2] in hopper_prefill.TILINGS and keys.itemsize == 2 and hardware.runs_gluon(queries.device)


def paged_attention_triton(
    queries: Tensor, keys: Tensor, values: Tensor, sequences: PagedSequences, sinks: Tensor | None = None
) -> Tensor:
    tokens, heads, head_dim = queries.shape
    block_tokens, kv_heads = keys.shape[1:3]
    group, count, table = heads // kv_heads, len(sequences.query_starts) - 1, sequences.block_table
    queries = queries.contiguous()
    out = empty_rows(queries, *queries.shape)
    if count == 0:
        return out
    sizes = kv_heads, group, head_dim, max(16, next_power_of_2(head_dim)), block_tokens, key_tile(queries, keys)
    shape = Shape(head_dim**-0.5 * LOG2_E.value, *sizes, sequences.window, sequences.skips_first)
    places = sequences.positions, sequences.query_starts
    inputs = queries, keys, values, table, table.stride(0), sequences.rows, *places
    early = dependent_launch.supported(queries.device)
    split_queries = next_power_of_2(min(sequences.max_query, 1 + sequences.max_drafts))
    if split_queries * group > _MAX_DECODE_ROWS:
        split_queries = 1

    segments = segment_count(table.shape[1] * block_tokens)
    stored = segment_storage(queries, count * split_queries, segments)
    if _suits_hopper(queries, keys) and group <= _MAX_DECODE_ROWS:
        hopper_decode.decode(queries, (keys, values), sequences, stored, shape, split_queries)
    else:
        tiling = decode_tiling(queries, count * kv_heads)
        decode_kernel[count * kv_heads, min(segments, max(_MIN_SPLITS, _DECODE_PROGRAMS // (count * kv_heads)))](
            *inputs, stored, segments, shape, split_queries, max(tiling.rows, next_power_of_2(split_queries * group)),
            early, num_warps=tiling.warps, num_stages=_stages(tiling, queries, keys), launch_pdl=early,
            enable_fp_fusion=False,
        )  # fmt: skip
    together = math.gcd(heads, 4)
    merge_kernel[count * split_queries, heads // together](
        stored, sinks, *places, out, segments, shape, split_queries, together, early,
        num_warps=together, launch_pdl=early, enable_fp_fusion=False,
    )  # fmt: skip
    if sequences.max_query <= split_queries:
        return out

    operands = *inputs, sinks, out, count, split_queries, shape
    if _suits_hopper(queries, keys):
        hopper_prefill.prefill(operands, (tokens * group // hopper_prefill.ROWS.value + count) * kv_heads)
    else:
        tiling = prefill_tiling(shape, queries)
        prefill_kernel[((tokens * group // tiling.rows + count) * kv_heads,)](
            *operands, tiling.rows, num_warps=tiling.warps, num_stages=_stages(tiling, queries, keys),
            enable_fp_fusion=False,
        )  # fmt: skip
    return out
