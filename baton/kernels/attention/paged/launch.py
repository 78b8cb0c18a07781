"""Tile sizes, split counts and launches for the paged attention kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.attention.paged import hopper
from baton.kernels.attention.paged.operands import PagedSequences
from baton.kernels.attention.paged.triton_kernel import decode_kernel, merge_kernel, prefill_kernel
from baton.kernels.sizes import cdiv, next_power_of_2

MAX_SPLITS = 64
_MIN_SPLITS = 3  # so that one long sequence in a large batch does not finish alone
_DECODE_PROGRAMS = 1024  # enough to fill the largest GPUs about twice
_MIN_SPLIT_KEYS = 128
_MAX_DECODE_ROWS = 64  # a stream with more (token, head) pairs in a group is served as a prefill
_HOPPER_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    rows: int  # (token, head) pairs; decode raises it to hold a whole group
    keys: int
    warps: int
    stages: int  # pipeline stages; the block-table lookup uses half, so loads overlap arithmetic only from 5 up


def decode_tiling(lanes: int, rows: int, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(16, 32 if lanes <= 128 else 16, 8, 2)
    return Tiling(16, 64 if lanes <= 128 else 32, 2 if lanes == 128 and rows <= 16 else 4, 5)


def prefill_tiling(lanes: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    if dtype == torch.float32:
        return Tiling(32 if lanes <= 128 else 16, 16, 8, 2)
    if hardware.shared_bytes(device) < _HOPPER_SHARED_BYTES:
        return Tiling(64, 32, 4, 5 if lanes <= 128 else 3)
    return Tiling(128, {128: 128, 256: 32}.get(lanes, 64), 8, 5)


def paged_attention_triton(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sequences: PagedSequences,
    sinks: Tensor | None = None,
    *,
    splits: int | None = None,
    decode: Tiling | None = None,
    prefill: Tiling | None = None,
) -> Tensor:
    """A decode's keys are cut into at most `splits` parts. With that fixed, no result depends on the batch."""
    if sequences.window or sinks is not None:
        raise NotImplementedError("the Triton kernels have neither windows nor sinks")
    tokens, heads, head_dim = queries.shape
    block_tokens, kv_heads = keys.shape[1:3]
    group = heads // kv_heads
    count = len(sequences.query_starts) - 1
    queries = queries.contiguous()
    out = torch.empty_like(queries)
    if count == 0:
        return out
    if splits is None:
        splits = min(MAX_SPLITS, max(_MIN_SPLITS, _DECODE_PROGRAMS // (count * kv_heads)))
    if not 1 <= splits <= MAX_SPLITS:
        raise ValueError(f"splits must be from 1 to {MAX_SPLITS}, not {splits}")
    table = sequences.block_table
    splits = min(splits, cdiv(table.shape[1] * block_tokens, _MIN_SPLIT_KEYS))  # further splits would have no keys
    inputs = (
        queries,
        keys,
        values,
        table,
        table.stride(0),
        sequences.rows,
        sequences.positions,
        sequences.query_starts,
    )
    lanes = max(16, next_power_of_2(head_dim))
    shape = {
        "SCALE": head_dim**-0.5 * math.log2(math.e),
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "LANES": lanes,
        "BLOCK_TOKENS": block_tokens,
    }

    early = dependent_launch.supported(queries.device)
    split_queries = next_power_of_2(min(sequences.max_query, 1 + sequences.max_drafts))
    if split_queries * group > _MAX_DECODE_ROWS:
        split_queries = 1
    tiling = decode or decode_tiling(lanes, split_queries * group, queries.dtype)
    parts = queries.new_empty(count, split_queries, heads, splits, head_dim, dtype=torch.float32)
    log_weights = queries.new_empty(count, split_queries, heads, splits, dtype=torch.float32)
    decode_kernel[(count * kv_heads, splits)](
        *inputs,
        parts,
        log_weights,
        **shape,
        MIN_SPLIT_KEYS=_MIN_SPLIT_KEYS,
        QUERIES=split_queries,
        SKIPS_FIRST=sequences.skips_first,
        ROWS=max(tiling.rows, next_power_of_2(split_queries * group)),
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        USE_PDL=early,
        launch_pdl=early,
    )
    merge_kernel[(count * split_queries, heads)](
        parts,
        log_weights,
        sequences.positions,
        sequences.query_starts,
        out,
        splits,
        HEAD_DIM=head_dim,
        LANES=lanes,
        MIN_SPLIT_KEYS=_MIN_SPLIT_KEYS,
        MAX_SPLITS=MAX_SPLITS,
        QUERIES=split_queries,
        USE_PDL=early,
        launch_pdl=early,
    )
    if sequences.max_query <= split_queries:
        return out
    pipelined = head_dim in hopper.TILINGS and queries.itemsize == 2 and hardware.runs_gluon(queries.device)
    if pipelined and prefill is None:
        grid = ((tokens * group // hopper.ROWS.value + count) * kv_heads,)
        hopper.pipelined_prefill_kernel[grid](
            *(*inputs, out, count, split_queries, shape["SCALE"], kv_heads, group, head_dim, block_tokens),
            *hopper.TILINGS[head_dim],
            launch_pdl=True,
        )
    else:
        tiling = prefill or prefill_tiling(lanes, queries.dtype, queries.device)
        prefill_kernel[((tokens * group // tiling.rows + count) * kv_heads,)](
            *inputs,
            out,
            count,
            split_queries,
            **shape,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
    return out
