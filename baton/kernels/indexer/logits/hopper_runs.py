"""The index scores of runs of tokens on Hopper's FP8 tensor cores, for queries rounded as their keys are.

A program folds a tile of keys (see `folding`) and streams queries past it, 128 (token, head) columns to a step.
Columns are ordered so that a thread's all belong to one token. Three programs share a multiprocessor, so their sums and
products overlap.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.indexer.logits.folding import WIDTH, fold_floats, fold_fp4, shuffle_channels, sum_heads
from baton.kernels.sizes import cdiv

TOKENS = gl.constexpr(128)  # to a program
KEYS = gl.constexpr(320)  # as many as leave shared memory for three programs
_COLUMNS = gl.constexpr(128)
_PART = gl.constexpr(64)  # keys to a product

_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1, 4], [8, 4, 1], [4, 1, 1], [2, 1, 0]))  # [key, block, word]
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


def fold_queries(queries: Tensor, weights: Tensor, key_bits: int) -> tuple[Tensor, Tensor]:
    """E4M3 queries [steps, 128, width], and float32 weights [steps, 128] that include the queries' scales."""
    tokens, heads, _ = queries.shape
    steps = cdiv(tokens * heads, _COLUMNS.value)
    folded = queries.new_empty(steps, _COLUMNS.value, WIDTH.value, dtype=torch.float8_e4m3fn)
    scaled = queries.new_empty(steps, _COLUMNS.value, dtype=torch.float32)
    _fold_queries_kernel[(steps,)](queries, weights, folded, scaled, tokens, heads, key_bits, num_warps=8)
    return folded, scaled


@triton.jit(do_not_specialize=["tokens"])
def _fold_queries_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    folded: tl.tensor,
    scaled: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = _COLUMNS // HEADS
    step, columns, channels = tl.program_id(0).to(tl.int64), tl.arange(0, _COLUMNS), tl.arange(0, WIDTH)
    token = step * STEP + columns // 2 % STEP
    heads = token * HEADS + columns // (2 * STEP) * 2 + columns % 2
    rows, scales = fold_floats(tl.load(queries + heads[:, None] * WIDTH + channels, (token < tokens)[:, None], 0.0))
    tl.store(
        folded + (step * _COLUMNS + columns[:, None]) * WIDTH + channels, shuffle_channels(rows) if BITS == 4 else rows
    )
    tl.store(scaled + step * _COLUMNS + columns, tl.load(weights + heads, token < tokens, 0.0) * scales)


@gluon.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "tokens"])
def run_logits_kernel(
    queries: gl.tensor,
    weights: gl.tensor,
    values: gl.tensor,
    scales: gl.tensor,
    table: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    positions: gl.tensor,
    scores: gl.tensor,
    scores_stride: gl.tensor,
    lengths: gl.tensor,
    tokens: gl.tensor,
    HEADS: gl.constexpr,
    BITS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
    RATIO: gl.constexpr,
) -> None:
    """`queries` and `weights` are from `fold_queries`."""
    tile = (
        gl.allocate_shared_memory(gl.float8e4nv, [KEYS // _PART, _PART, WIDTH], _SHARED),
        gl.allocate_shared_memory(gl.float32, [KEYS // _PART, _PART], _FLAT),
    )
    ring = (
        gl.allocate_shared_memory(gl.float8e4nv, [2, _COLUMNS, WIDTH], _SHARED),
        gl.allocate_shared_memory(gl.float32, [2, _COLUMNS], _FLAT),
    )
    STEP: gl.constexpr = _COLUMNS // HEADS
    start = gl.program_id(0) * TOKENS
    group_stop = gl.minimum(start + TOKENS, tokens)
    members = start + gl.arange(0, TOKENS, _SPREAD)
    owners = gl.load(sequences + members, members < tokens, -1)
    member_lengths = (gl.load(positions + members, members < tokens, 0) + 1) // RATIO
    gl.store(lengths + members, member_lengths, (members < tokens) & (gl.program_id(1) == 0))
    while start < group_stop:
        sequence = gl.load(sequences + start)
        stop = gl.min(gl.where((members > start) & (owners != sequence), members, group_stop), 0)
        length = (gl.load(positions + stop - 1) + 1) // RATIO
        blocks = table + sequence.to(gl.int64) * table_stride
        for first_key in range(gl.program_id(1) * KEYS, length, gl.num_programs(1) * KEYS):
            _fetch_step(ring, queries, weights, start // STEP)
            for part in range(KEYS // _PART):
                rows, factors = _fold_keys(values, scales, blocks, first_key + part * _PART, length, BITS, BLOCK_ROWS)
                tile[0].index(part).store(rows)
                tile[1].index(part).store(factors)
            for step in range(start // STEP, gl.cdiv(stop, STEP)):
                async_copy.wait_group(0)
                hopper.fence_async_shared()
                gl.thread_barrier()
                if (step + 1) * STEP < stop:
                    _fetch_step(ring, queries, weights, step + 1)
                _score_step(tile, ring, step, start, stop, scores + first_key, scores_stride, length - first_key, STEP)
            gl.thread_barrier()
        start = stop


@gluon.jit
def _fold_keys(
    values: gl.tensor,
    scales: gl.tensor,
    blocks: gl.tensor,
    first: gl.tensor,
    length: gl.tensor,
    BITS: gl.constexpr,
    BLOCK_ROWS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """E4M3 keys and their scales. Indices past the end are clamped to the last key, so that no load needs a mask."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _BYTES if BITS == 8 else gl.SliceLayout(2, _WORDS))
    indices = gl.minimum(first + gl.arange(0, _PART, ROWS), length - 1).to(gl.uint32)
    slots = gl.load(blocks + indices // BLOCK_ROWS).to(gl.int64) * BLOCK_ROWS + indices % BLOCK_ROWS
    if BITS == 8:
        codes = gl.load(values + slots[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _BYTES))[None, :])
        rows, factors = codes.to(gl.float8e4nv, bitcast=True), gl.load(scales.to(gl.pointer_type(gl.float32)) + slots)
    else:
        places = slots[:, None] * 4 + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, _WORDS)))[None, :]
        fours = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, _WORDS)))[None, :][:, None, :]
        words = gl.load(values.to(gl.pointer_type(gl.int32)) + places[:, :, None] * 4 + fours)
        rows, factors = fold_fp4(words, gl.load(scales + places))
        rows = shuffle_channels(rows)
    return rows, factors


@gluon.jit
def _fetch_step(ring: gl.tuple, queries: gl.tensor, weights: gl.tensor, step: gl.tensor) -> None:
    first = step.to(gl.int64) * _COLUMNS
    offsets = gl.arange(0, _COLUMNS, gl.SliceLayout(1, _BYTES))[:, None] * WIDTH
    offsets += gl.arange(0, WIDTH, gl.SliceLayout(0, _BYTES))[None, :]
    async_copy.async_copy_global_to_shared(ring[0].index(step & 1), queries + first * WIDTH + offsets)
    async_copy.async_copy_global_to_shared(ring[1].index(step & 1), weights + first + gl.arange(0, _COLUMNS, _SPREAD))
    async_copy.commit_group()


@gluon.constexpr_function
def _by_token(tokens: int) -> gl.DistributedLinearLayout:
    """Where a product's sums [key, token] lie."""
    lanes = [[0, 1], [0, 2 if tokens == 4 else 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, tokens])


@gluon.jit
def _score_step(
    tile: gl.tuple,
    ring: gl.tuple,
    step: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    scores: gl.tensor,
    scores_stride: gl.tensor,
    key_count: gl.tensor,
    STEP: gl.constexpr,
) -> None:
    """Score a tile's first `key_count` keys for those of a step's tokens that lie in [start, stop)."""
    right = ring[0].index(step & 1).permute((1, 0))
    weight = ring[1].index(step & 1).load(gl.SliceLayout(0, _PRODUCTS))
    zeros = gl.zeros([_PART, _COLUMNS], gl.float32, _PRODUCTS)
    for part in range(KEYS // _PART):
        pending = hopper.warpgroup_mma(tile[0].index(part), right, zeros, use_acc=False, is_async=True)
        factors = tile[1].index(part).load(gl.SliceLayout(1, _PRODUCTS))
        sums = sum_heads(hopper.warpgroup_mma_wait(0, (pending,)), weight, STEP)
        sums = gl.convert_layout(sums, _by_token(STEP), assert_trivial=True)
        sums *= gl.convert_layout(factors, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
        token = step * STEP + gl.arange(0, STEP, gl.SliceLayout(0, sums.type.layout))[None, :]
        key = part * _PART + gl.arange(0, _PART, gl.SliceLayout(1, sums.type.layout))[:, None]
        inside = key < gl.where((token >= start) & (token < stop), key_count, 0)
        gl.store(scores + token.to(gl.int64) * scores_stride + key, sums, inside)
