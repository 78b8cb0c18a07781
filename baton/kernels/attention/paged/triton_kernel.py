"""The Triton kernels. Sequences of at most QUERIES tokens go to decode and merge, and the others to prefill.

A token gets the same bits either way: see `segments`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from baton.kernels.attention.segments import (
    LOG2_E,
    absorb,
    empty_state,
    merge,
    merge_stored,
    segment_start,
    store_state,
)
from baton.kernels.dependent_launch import await_inputs, await_previous, release_dependents
from baton.kernels.exact_sum import in_plain_order

PER_STEP = ["block_table", "table_stride", "table_rows", "positions", "query_starts"]


class Shape(NamedTuple):
    scale: float  # includes log2(e)
    kv_heads: int
    group: int
    head_dim: int
    lanes: int  # `head_dim` as a power of two
    block_tokens: int
    keys: int  # to a tile
    window: int
    skips_first: bool


@triton.jit
def first_visible(position: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.window:
        first = tl.maximum(position - (SHAPE.window - 1), 0)
    else:
        first = tl.minimum(position, 1 if SHAPE.skips_first else 0)
    return first


@triton.jit
def _widen(rows: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return rows if rows.dtype == DTYPE else in_plain_order(rows.to(DTYPE))


@triton.jit
def _attend(
    q: tl.tensor,
    state: tl.tuple,
    cache: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    own: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Add the keys [start, stop) to a segment. `own` is each row's position, or None for whole tiles that all see."""
    keys, values, blocks = cache
    lanes = tl.arange(0, SHAPE.lanes)[None, :]
    KEYS: tl.constexpr = SHAPE.keys
    for first in range(start // KEYS * KEYS, stop, KEYS):
        places = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        # Places outside the range repeat its ends, so unwritten or expired memory is never read.
        read = (places if own is None else tl.minimum(tl.maximum(places, start), stop - 1)).to(tl.uint32)
        slots = tl.load(blocks + read // SHAPE.block_tokens) * SHAPE.block_tokens + read % SHAPE.block_tokens
        offsets = slots.to(tl.int64)[:, None] * (SHAPE.kv_heads * SHAPE.head_dim) + lanes
        k = _widen(tl.load(keys + offsets, lanes < SHAPE.head_dim, 0.0), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if own is not None:
            scores = tl.where(places[None, :] <= own, scores, float("-inf"))
            if SHAPE.window or SHAPE.skips_first:
                scores = tl.where(places[None, :] >= first_visible(own, SHAPE), scores, float("-inf"))
        v = _widen(tl.load(values + offsets, lanes < SHAPE.head_dim, 0.0), q.dtype)
        state = absorb(state, scores, SHAPE.scale, v)
    return state


@triton.jit
def _initial_state(sinks: tl.tensor, heads: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """What the first segment is merged into."""
    peak, total, mixed = empty_state(heads.shape[0], SHAPE.lanes)
    if sinks is not None:
        peak, total = tl.load(sinks + heads) * LOG2_E, total + 1
    return peak, total, mixed


@triton.jit(do_not_specialize=[*PER_STEP, "segments"])
def decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    stored: tl.tuple,
    segments: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One sequence and KV head, and a share of its segments, whose states it writes."""
    await_inputs(USE_PDL)
    sequence, kv_head = tl.program_id(0) // SHAPE.kv_heads, tl.program_id(0) % SHAPE.kv_heads
    token = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - token
    if (query_count == 0) | (query_count > QUERIES):
        return
    first_position = tl.load(positions + token)
    blocks = block_table + tl.load(table_rows + token).to(tl.int64) * table_stride
    length, segment = first_position + query_count, tl.program_id(1)
    if segment_start(segment) >= length:
        return
    rows, lanes = tl.arange(0, ROWS), tl.arange(0, SHAPE.lanes)[None, :]
    index, head = rows // SHAPE.group, kv_head * SHAPE.group + rows % SHAPE.group
    heads: tl.constexpr = SHAPE.kv_heads * SHAPE.group
    real = index < query_count
    mask = real[:, None] & (lanes < SHAPE.head_dim)
    q = tl.load(queries + ((token + index).to(tl.int64) * heads + head)[:, None] * SHAPE.head_dim + lanes, mask, 0)
    cache = (keys + kv_head * SHAPE.head_dim, values + kv_head * SHAPE.head_dim, blocks)
    own = first_position if QUERIES == 1 else (first_position + index)[:, None]
    while segment_start(segment) < length:
        start = tl.maximum(segment_start(segment), first_visible(first_position, SHAPE))
        stop = tl.minimum(segment_start(segment + 1), length)
        if start < stop:
            state = _attend(q, empty_state(ROWS, SHAPE.lanes), cache, start, stop, own, SHAPE)
            places = ((sequence * QUERIES + index).to(tl.int64) * segments + segment) * heads + head
            store_state(stored, places, state, real, SHAPE.head_dim)
        segment += tl.num_programs(1)


@triton.jit(do_not_specialize=["positions", "query_starts", "segments"])
def merge_kernel(
    stored: tl.tuple,
    sinks: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    SHAPE: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One query, and HEADS of its heads. It starts once the decode kernel has awaited the step's inputs."""
    release_dependents(USE_PDL)
    sequence, index = tl.program_id(0) // QUERIES, tl.program_id(0) % QUERIES
    first_token = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - first_token
    is_decoded = (index < query_count) & (query_count <= QUERIES)
    position = tl.load(positions + first_token, is_decoded) + index
    await_previous(USE_PDL)
    if not is_decoded:
        return
    heads: tl.constexpr = SHAPE.kv_heads * SHAPE.group
    head, lanes = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, SHAPE.lanes)[None, :]
    places, state = tl.program_id(0).to(tl.int64) * segments * heads + head, _initial_state(sinks, head, SHAPE)
    state = merge_stored(state, stored, places, first_visible(position, SHAPE), position, heads, SHAPE.head_dim)
    out += ((first_token + index).to(tl.int64) * heads + head[:, None]) * SHAPE.head_dim + lanes
    tl.store(out, state[2] * (1 / state[1])[:, None], lanes < SHAPE.head_dim)


@triton.jit
def _first_tile(query_starts: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Numbers the tiles without a scan, at the price of at most one idle tile for each sequence."""
    return tl.load(query_starts + sequence) * GROUP // ROWS + sequence


@triton.jit
def locate_tile(
    query_starts: tl.tensor, sequence_count: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A prefill program's KV head, its sequence's first token and token count, and its first pair in that sequence."""
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the last tiles have the most keys, and go first
    sequence, beyond = 0, sequence_count
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = _first_tile(query_starts, middle, GROUP, ROWS) <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    first_token = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - first_token
    first_pair = (tile - _first_tile(query_starts, sequence, GROUP, ROWS)) * ROWS
    return kv_head, first_token, query_count, first_pair


@triton.jit(do_not_specialize=[*PER_STEP, "sequence_count", "split_queries"])
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    sequence_count: tl.tensor,
    split_queries: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One KV head and ROWS of a sequence's (token, head in group) pairs, so that any group size fills the tile."""
    GROUP: tl.constexpr = SHAPE.group
    kv_head, first_token, query_count, first_pair = locate_tile(
        query_starts, sequence_count, SHAPE.kv_heads, GROUP, ROWS
    )
    if (query_count <= split_queries) | (first_pair >= query_count * GROUP):
        return
    first_position = tl.load(positions + first_token)
    blocks = block_table + tl.load(table_rows + first_token).to(tl.int64) * table_stride
    pairs, lanes = first_pair + tl.arange(0, ROWS), tl.arange(0, SHAPE.lanes)[None, :]
    mask = (pairs < query_count * GROUP)[:, None] & (lanes < SHAPE.head_dim)
    head = kv_head * GROUP + pairs % GROUP
    offsets = ((first_token + pairs // GROUP).to(tl.int64) * (SHAPE.kv_heads * GROUP) + head)[:, None] * SHAPE.head_dim
    q = tl.load(queries + offsets + lanes, mask, 0)
    cache = (keys + kv_head * SHAPE.head_dim, values + kv_head * SHAPE.head_dim, blocks)
    earliest, own = first_position + first_pair // GROUP, (first_position + pairs // GROUP)[:, None]
    length = first_position + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, query_count)
    merged, segment = _initial_state(sinks, head, SHAPE), 0
    while segment_start(segment) < length:
        start = tl.maximum(segment_start(segment), first_visible(earliest, SHAPE))
        stop = tl.minimum(segment_start(segment + 1), length)
        if start < stop:
            state = empty_state(ROWS, SHAPE.lanes)
            if not SHAPE.window:
                edge = tl.minimum(tl.maximum(earliest // SHAPE.keys * SHAPE.keys, start), stop)
                state, start = _attend(q, state, cache, start, edge, None, SHAPE), edge
            merged = merge(merged, _attend(q, state, cache, start, stop, own, SHAPE))
        segment += 1
    tl.store(out + offsets + lanes, merged[2] * (1 / merged[1])[:, None], mask)
