"""The Triton kernels. Sequences of at most QUERIES tokens go to decode and merge, and the others to prefill.

Scores are in base 2: SCALE includes log2(e).
"""

import triton
import triton.language as tl

from baton.kernels.dependent_launch import await_inputs

PER_STEP = ["block_table", "table_stride", "table_rows", "positions", "query_starts"]


@triton.jit
def _attend(
    q: tl.tensor,
    state: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    last_visible: tl.tensor,
    SCALE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    first_visible: tl.tensor = None,
) -> tl.tuple:
    """Fold positions [start, stop) into the running softmax, whose state is (weighted values, peak, total weight).

    `last_visible` is each row's last position, or None if the range is whole tiles that every row sees.
    """
    mixed, peak, total = state
    lanes = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        places = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        # Places past the end repeat the last one, so unwritten memory is never read.
        read = (places if last_visible is None else tl.minimum(places, stop - 1)).to(tl.uint32)
        slots = tl.load(blocks + read // BLOCK_TOKENS) * BLOCK_TOKENS + read % BLOCK_TOKENS
        offsets = slots.to(tl.int64)[:, None] * SLOT_STRIDE + lanes
        k = tl.load(keys + offsets, lanes < HEAD_DIM, 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(places[None, :] <= last_visible, scores, float("-inf"))
        if first_visible is not None:
            scores = tl.where(places[None, :] >= first_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        v = tl.load(values + offsets, lanes < HEAD_DIM, 0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return mixed, peak, total


@triton.jit
def _empty_state(ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    return tl.zeros([ROWS, LANES], tl.float32), tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def _split_keys(length: tl.tensor, splits: tl.tensor, MIN_SPLIT_KEYS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(length, splits * MIN_SPLIT_KEYS) * MIN_SPLIT_KEYS


@triton.jit(do_not_specialize=PER_STEP)
def decode_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    table_rows: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    SKIPS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One sequence, KV head and split. A short sequence leaves its later splits idle."""
    await_inputs(USE_PDL)
    tl.static_assert(MIN_SPLIT_KEYS % KEYS == 0)
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    token = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - token
    if (query_count == 0) | (query_count > QUERIES):
        return
    first_position = tl.load(positions + token)
    length = first_position + query_count
    blocks = block_table + tl.load(table_rows + token).to(tl.int64) * table_stride
    split_keys = _split_keys(length, splits, MIN_SPLIT_KEYS)
    start = split * split_keys
    if start >= length:
        return
    stop = tl.minimum(start + split_keys, length)
    rows = tl.arange(0, ROWS)
    lanes = tl.arange(0, LANES)[None, :]
    real = rows < query_count * GROUP
    mask = real[:, None] & (lanes < HEAD_DIM)
    heads = ((token + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    q = tl.load(queries + heads[:, None] * HEAD_DIM + lanes, mask, 0)
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    stride: tl.constexpr = KV_HEADS * HEAD_DIM
    # A query that lies before this split sees one key of it, to stay finite. The merge leaves that part out.
    last = (
        stop - 1 if QUERIES == 1 else tl.minimum(tl.maximum(first_position + rows // GROUP, start), stop - 1)[:, None]
    )
    mixed, peak, total = _attend(
        q, _empty_state(ROWS, LANES), keys, values, blocks, start, stop, last, SCALE, stride, HEAD_DIM, BLOCK_TOKENS,
        KEYS, tl.minimum(first_position, 1) if SKIPS_FIRST else None,
    )  # fmt: skip
    query = (sequence * QUERIES + rows // GROUP).to(tl.int64)
    places = ((query * KV_HEADS + kv_head) * GROUP + rows % GROUP) * splits + split
    tl.store(parts + places[:, None] * HEAD_DIM + lanes, mixed / total[:, None], mask)
    tl.store(log_weights + places, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["positions", "query_starts", "splits"])
def merge_kernel(
    parts: tl.tensor,
    log_weights: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One query and head: the weighted mean of its splits."""
    await_inputs(USE_PDL)
    query, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, index = tl.program_id(0) // QUERIES, tl.program_id(0) % QUERIES
    first_token = tl.load(query_starts + sequence)
    query_count = tl.load(query_starts + sequence + 1) - first_token
    if (index >= query_count) | (query_count > QUERIES):
        return
    token, first_position = first_token + index, tl.load(positions + first_token)
    used = tl.cdiv(first_position + index + 1, _split_keys(first_position + query_count, splits, MIN_SPLIT_KEYS))
    log_weights += (query * heads + head) * splits
    parts += (query * heads + head) * splits * HEAD_DIM
    logs = tl.load(log_weights + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < used, float("-inf"))
    peak = tl.max(logs, 0)
    lanes = tl.arange(0, LANES)
    sums = tl.zeros([16, LANES], tl.float32)
    for first in range(0, used, 16):
        indices = first + tl.arange(0, 16)[:, None]
        weights = tl.exp2(tl.load(log_weights + indices, indices < used, float("-inf")) - peak)
        sums += weights * tl.load(parts + indices * HEAD_DIM + lanes, (indices < used) & (lanes < HEAD_DIM), 0)
    mean = tl.sum(sums, 0) / tl.sum(tl.exp2(logs - peak), 0)
    tl.store(out + (token.to(tl.int64) * heads + head) * HEAD_DIM + lanes, mean, lanes < HEAD_DIM)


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
    out: tl.tensor,
    sequence_count: tl.tensor,
    split_queries: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One KV head and ROWS of a sequence's (token, head in group) pairs, so that any group size fills the tile."""
    kv_head, first_token, query_count, first_pair = locate_tile(query_starts, sequence_count, KV_HEADS, GROUP, ROWS)
    if (query_count <= split_queries) | (first_pair >= query_count * GROUP):
        return
    first_position = tl.load(positions + first_token)
    blocks = block_table + tl.load(table_rows + first_token).to(tl.int64) * table_stride
    pairs = first_pair + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    mask = (pairs < query_count * GROUP) & (lanes < HEAD_DIM)
    heads = ((first_token + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    q = tl.load(queries + heads * HEAD_DIM + lanes, mask, 0)
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    stride: tl.constexpr = KV_HEADS * HEAD_DIM
    edge = (first_position + first_pair // GROUP) // KEYS * KEYS  # every row sees the keys below this
    stop = first_position + tl.minimum((first_pair + ROWS - 1) // GROUP + 1, query_count)
    own = first_position + pairs // GROUP
    state = _empty_state(ROWS, LANES)
    state = _attend(q, state, keys, values, blocks, 0, edge, None, SCALE, stride, HEAD_DIM, BLOCK_TOKENS, KEYS)
    narrow: tl.constexpr = min(KEYS, 64)  # less is wasted past the diagonal, and the mask needs fewer registers
    state = _attend(q, state, keys, values, blocks, edge, stop, own, SCALE, stride, HEAD_DIM, BLOCK_TOKENS, narrow)
    mixed, _, total = state
    tl.store(out + heads * HEAD_DIM + lanes, mixed / total[:, None], mask)
