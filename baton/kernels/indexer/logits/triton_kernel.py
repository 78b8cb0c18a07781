"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import hardware
from baton.kernels.indexer.logits import folding, hopper, hopper_runs
from baton.kernels.indexer.top_k import Scores
from baton.kernels.kv_cache.row_codecs import e4m3_values, load_rows
from baton.kernels.kv_cache.row_formats import FP4_E8M0, FP4_HADAMARD, FP8_FLOAT, FP8_HADAMARD, Rows
from baton.kernels.kv_cache.slot_lists import Pages
from baton.kernels.kv_cache.slot_lists.triton_kernel import look_up_slots
from baton.kernels.sizes import cdiv

_PROGRAMS = 2048  # enough to fill a GPU several times over, and few enough that idle ones cost little
_FP8_PROGRAMS = 4096
_TOKEN_PROGRAMS = 8  # to a multiprocessor: two waves, of which the second evens out unequal lengths
_FP8_FORMATS = FP4_E8M0, FP4_HADAMARD, FP8_FLOAT, FP8_HADAMARD
# The compiler would fuse multiplies and adds differently in each kernel, and a score must be the same from either.
_EXACT = {"enable_fp_fusion": False}
_RUN_TOKENS = 64


def index_logits_triton(
    queries: Tensor,
    weights: Tensor,
    keys: Rows,
    pages: Pages,
    ratio: int,
    longest: int,
    one_each: bool,
    rounded: bool = False,
) -> Scores:
    if one_each:
        return _score_each_token(queries, weights, keys, pages, ratio, longest, None, 1, rounded)
    tokens, heads, width = queries.shape
    scores = Scores.empty(tokens, longest, queries.device)
    operands = (
        *(keys.values, keys.scales, pages.table, pages.table.stride(0), pages.sequences, pages.positions),
        *(scores.values, scores.values.shape[1], scores.lengths, tokens, heads),
    )
    if _suits_hopper(queries, keys, rounded):
        token_groups = cdiv(tokens, hopper_runs.TOKENS.value)
        grid = token_groups, _key_programs(scores, hopper_runs.KEYS.value, token_groups, _FP8_PROGRAMS)
        hopper_runs.run_logits_kernel[grid](
            *hopper_runs.fold_queries(queries, weights, keys.codec[0]),
            *operands,
            keys.codec[0],
            pages.block_rows,
            ratio,
            maxnreg=168,
            **_EXACT,
        )
    else:
        token_groups, tile = cdiv(tokens, _RUN_TOKENS), _key_tile(queries)
        _run_logits_kernel[(token_groups, _key_programs(scores, tile, token_groups))](
            queries, weights, *operands, width, keys.codec, pages.block_rows, ratio, _RUN_TOKENS, tile, **_EXACT
        )
    return scores


def pool_logits_triton(
    queries: Tensor,
    weights: Tensor,
    keys: Rows,
    pages: Pages,
    ratio: int,
    pool: Tensor,
    pool_block: int,
    rounded: bool = False,
) -> Scores:
    return _score_each_token(
        queries, weights, keys, pages, ratio, pool.shape[1] * pool_block, pool, pool_block, rounded
    )


def _score_each_token(
    queries: Tensor,
    weights: Tensor,
    keys: Rows,
    pages: Pages,
    ratio: int,
    longest: int,
    pool: Tensor | None,
    pool_block: int,
    rounded: bool,
) -> Scores:
    tokens, heads, width = queries.shape
    scores = Scores.empty(tokens, longest, queries.device)
    operands = (
        *(queries, weights, keys.values, keys.scales, pages.table, pages.table.stride(0), pages.sequences),
        *(pages.positions, scores.values, scores.values.shape[1], scores.lengths, pool),
        *(pages.block_rows, ratio, 0 if pool is None else pool.shape[1], pool_block),
    )
    if _suits_hopper(queries, keys, rounded):
        room = max(1, _TOKEN_PROGRAMS * hardware.multiprocessors(queries.device) // tokens)
        hopper.token_logits_kernel[tokens, min(cdiv(scores.values.shape[1], hopper.KEYS.value), room)](
            *operands, heads, keys.codec[0], num_warps=hopper.WARPS, maxnreg=128, launch_pdl=True, **_EXACT
        )
    else:
        grid = tokens, _key_programs(scores, hopper.KEYS.value, tokens)
        _token_logits_kernel[grid](*operands, heads, width, keys.codec, _key_tile(queries), num_stages=1, **_EXACT)
    return scores


def _suits_hopper(queries: Tensor, keys: Rows, rounded: bool) -> bool:
    has_shape = queries.shape[1] in (32, 64) and queries.shape[2] == folding.WIDTH.value
    return rounded and keys.format in _FP8_FORMATS and has_shape and hardware.runs_gluon_on(queries)


def _key_tile(queries: Tensor) -> int:
    """One shape of product for both portable kernels, so that they add the heads in one order."""
    return 64 if queries.dtype == torch.float32 else 128


def _key_programs(scores: Scores, tile_keys: int, token_programs: int, programs: int = _PROGRAMS) -> int:
    return min(cdiv(scores.values.shape[1], tile_keys), cdiv(programs, token_programs))


@triton.jit
def _load_keys(
    values: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys, and a factor for each one's score."""
    # An FP8 key with one scale widens to float16 in one instruction, and its scale passes through the rectifier.
    if CODEC[3] and CODEC[1] == WIDTH and tl.float32 != DTYPE:
        starts = tl.maximum(slots, 0).to(tl.int64)
        codes = tl.load(values + starts[:, None] * WIDTH + tl.arange(0, WIDTH), (slots >= 0)[:, None], 0)
        keys = e4m3_values(codes, tl.float16), tl.load(scales.to(tl.pointer_type(tl.float32)) + starts, slots >= 0, 0.0)
    else:
        keys = load_rows(values, scales, slots, WIDTH, CODEC, DTYPE), tl.full(slots.shape, 1, tl.float32)
    return keys


@triton.jit
def _score(keys: tl.tuple, query: tl.tensor, weight: tl.tensor) -> tl.tensor:
    products = tl.dot(keys[0], tl.trans(query.to(keys[0].dtype)), input_precision="ieee")
    return tl.sum(tl.maximum(products, 0) * weight.to(tl.float32), 1) * keys[1]


@triton.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "pool"])
def _token_logits_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    lengths: tl.tensor,
    pool: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    RATIO: tl.constexpr,
    POOL_BLOCKS: tl.constexpr,
    POOL_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Holds one token's query and streams keys past it."""
    token = tl.program_id(0).to(tl.int64)
    length = (tl.load(positions + token) + 1) // RATIO
    blocks = table + tl.load(sequences + token).to(tl.int64) * table_stride
    if pool is not None:
        length -= tl.maximum(tl.cdiv(length, POOL_BLOCK) - POOL_BLOCKS, 0) * POOL_BLOCK
    tl.store(lengths + token, length, tl.program_id(1) == 0)
    if tl.program_id(1) * KEYS < length:
        heads = token * HEADS + tl.arange(0, HEADS)
        query = tl.load(queries + heads[:, None] * WIDTH + tl.arange(0, WIDTH))
        weight = tl.load(weights + heads)
        for first in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
            columns = first + tl.arange(0, KEYS)
            visible = columns < length
            indices = columns
            if pool is not None:
                chosen = tl.load(pool + token * POOL_BLOCKS + columns // POOL_BLOCK, visible, 0)
                indices = chosen * POOL_BLOCK + columns % POOL_BLOCK
            slots = look_up_slots(blocks, indices, visible, BLOCK_ROWS)
            keys = _load_keys(values, scales, slots, WIDTH, CODEC, query.dtype)
            tl.store(scores + token * scores_stride + columns, _score(keys, query, weight), visible)


@triton.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "tokens"])
def _run_logits_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODEC: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RATIO: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """For each run of one sequence's tokens in a group, unpacks a tile of keys once and streams queries past it."""
    start = tl.program_id(0) * GROUP
    group_stop = tl.minimum(start + GROUP, tokens)
    members = start + tl.arange(0, GROUP)
    owners = tl.load(sequences + members, members < tokens, -1)
    member_lengths = (tl.load(positions + members, members < tokens, 0) + 1) // RATIO
    tl.store(lengths + members, member_lengths, (members < tokens) & (tl.program_id(1) == 0))
    while start < group_stop:
        sequence = tl.load(sequences + start)
        stop = tl.min(tl.where((members > start) & (owners != sequence), members, group_stop))
        length = (tl.load(positions + stop - 1) + 1) // RATIO
        blocks = table + sequence.to(tl.int64) * table_stride
        for first_key in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
            columns = first_key + tl.arange(0, KEYS)
            slots = look_up_slots(blocks, columns, columns < length, BLOCK_ROWS)
            keys = _load_keys(values, scales, slots, WIDTH, CODEC, queries.dtype.element_ty)
            for token in range(start, stop):
                heads = token * HEADS + tl.arange(0, HEADS)
                query, weight = (
                    tl.load(queries + heads[:, None] * WIDTH + tl.arange(0, WIDTH)),
                    tl.load(weights + heads),
                )
                tl.store(
                    scores + tl.cast(token, tl.int64) * scores_stride + columns,
                    _score(keys, query, weight),
                    columns < length,
                )
        start = stop
