"""`sparse_attention` in Gluon, on the tiles of `row_tiles_hopper`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.row_tiles_hopper import (
    COPY,
    LOG2_E,
    LOGITS,
    OUTPUT,
    ROTATED,
    ROW_FACTOR,
    SHARED,
    SHARED_LIST,
    TILE,
    WIDTH,
    absorb,
    columns,
    fetch,
    partial_sums,
    per_output_row,
    rotate,
    unpack,
)

WARPS = 8
MOST_TILES = 64  # of a program, whose slots share the memory that the rows leave

_LIST = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


@gluon.jit(do_not_specialize=["positions", "split_tiles", "table_stride", "sequences"])
def attend_kernel(
    queries: gl.tensor,
    sinks: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    parts: gl.tensor,
    log_sums: gl.tensor,
    split_tiles: gl.tensor,
    query_eps: gl.tensor,
    window_values: gl.tensor,
    window_scales: gl.tensor,
    window_slots: gl.tensor,
    history_values: gl.tensor,
    history_scales: gl.tensor,
    history_slots: gl.tensor,  # lists or, with PAGED, a block table
    table_stride: gl.tensor,
    sequences: gl.tensor,
    HISTORY_COUNT: gl.constexpr,
    PAGED: gl.constexpr,
    HEADS: gl.constexpr,
    WINDOW_COUNT: gl.constexpr,
    ENDED_LANES: gl.constexpr,
    WINDOW_CODEC: gl.constexpr,
    HISTORY_CODEC: gl.constexpr,
    LIST_TILES: gl.constexpr,
    ONE_FORMAT: gl.constexpr,
) -> None:
    WINDOW_TILES: gl.constexpr = (WINDOW_COUNT + TILE - 1) // TILE
    TILES: gl.constexpr = WINDOW_TILES + (HISTORY_COUNT + TILE - 1) // TILE
    token, split, first_head = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.program_id(2) * TILE
    first = split * split_tiles
    stop = gl.minimum(first + split_tiles, TILES)
    query = gl.allocate_shared_memory(gl.bfloat16, [TILE, WIDTH], SHARED)
    buffers = gl.allocate_shared_memory(gl.bfloat16, [2, TILE, WIDTH], SHARED)
    weights = gl.allocate_shared_memory(gl.bfloat16, [TILE, TILE], SHARED)
    flat_list = gl.allocate_shared_memory(gl.int32, [LIST_TILES * TILE], SHARED_LIST)
    slots = flat_list._reinterpret(gl.int32, [LIST_TILES, TILE], SHARED_LIST)

    entries = gl.arange(0, LIST_TILES * TILE, _LIST)
    window_count, history_count, window_tiles = WINDOW_COUNT, HISTORY_COUNT, WINDOW_TILES
    if ENDED_LANES:
        lanes = gl.arange(0, ENDED_LANES, _LIST)
        whole = gl.load(window_slots + token * WINDOW_COUNT + lanes, lanes < WINDOW_COUNT, -1)
        window_count = gl.min(gl.where(whole < 0, lanes, WINDOW_COUNT), 0)
        window_tiles = (window_count + TILE - 1) // TILE
    if sequences is not None:
        history_count = (gl.load(positions + token) + 1) // PAGED[1]
    if ENDED_LANES or sequences is not None:
        # Share out the tiles that this token has, and number them from the split's first. It always runs one.
        tiles = window_tiles + (history_count + TILE - 1) // TILE
        share = (tiles + gl.num_programs(1) - 1) // gl.num_programs(1)
        skipped = split * share
        first, stop = split * 0, gl.maximum(gl.minimum(share, tiles - skipped), 1)
        listed = gl.load(
            window_slots + token * WINDOW_COUNT + skipped * TILE + entries, skipped * TILE + entries < window_count, -1
        )
        window_tiles -= skipped
    else:
        listed = gl.load(window_slots + token * WINDOW_COUNT + entries, entries < WINDOW_COUNT, -1)
    if history_slots is not None:
        entries -= window_tiles * TILE
        inside = (entries >= 0) & (entries < history_count)
        if sequences is None:
            listed = gl.maximum(listed, gl.load(history_slots + token * HISTORY_COUNT + entries, inside, -1))
        else:
            inside &= entries >= PAGED[3]
            indices = (entries + 1) * PAGED[2] - 1
            table = history_slots + gl.load(sequences + token).to(gl.int64) * table_stride
            blocks = gl.load(table + indices // PAGED[0], inside, 0)
            listed = gl.where(inside, blocks * PAGED[0] + indices % PAGED[0], listed)
    turns = rotary + gl.load(positions + token).to(gl.int64) * ROTATED + columns(ROTATED)
    head_starts = gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None] * WIDTH
    queries += (token * HEADS + first_head) * WIDTH
    query_tail = gl.load(queries + head_starts + (WIDTH - ROTATED) + columns(ROTATED))
    async_copy.async_copy_global_to_shared(query, queries + head_starts + columns(WIDTH))
    async_copy.commit_group()
    flat_list.store(listed)
    gl.thread_barrier()

    # The first split starts from the sink. A finite floor keeps a split without rows free of NaN.
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, LOGITS))
    sink = gl.where(split == 0, gl.load(sinks + heads) * LOG2_E, -1e30)
    query_turns = gl.load(turns)
    if history_slots is None or first < window_tiles:
        unpack(
            fetch(window_values, window_scales, slots.index(first), WINDOW_CODEC),
            buffers.index(first % 2),
            WINDOW_CODEC,
        )
    else:
        unpack(
            fetch(history_values, history_scales, slots.index(first), HISTORY_CODEC),
            buffers.index(first % 2),
            HISTORY_CODEC,
        )
    async_copy.wait_group(0)
    gl.thread_barrier()
    scale = LOG2_E * ROW_FACTOR * WIDTH**-0.5
    if query_eps is not None:
        squares = query_tail.to(gl.float32) * query_tail.to(gl.float32)
        for start in gl.static_range(0, WIDTH - ROTATED, ROTATED):
            run = query.slice(start, ROTATED, 1).load(COPY).to(gl.float32)
            squares += run * run
        inverse_rms = gl.rsqrt(gl.sum(squares, 1) / WIDTH + query_eps)
        scale = gl.convert_layout(inverse_rms * scale, gl.SliceLayout(1, LOGITS))[:, None]
    query.slice(WIDTH - ROTATED, ROTATED, 1).store(rotate(query_tail, query_turns, 1.0))

    totals = partial_sums(gl.zeros([TILE, TILE], gl.float32, LOGITS))
    state = sink, totals, gl.zeros([TILE, WIDTH], gl.float32, OUTPUT)
    shared = query, buffers, weights, slots
    if ONE_FORMAT:  # one loop for both sources keeps fewer registers alive
        for tile in range(first, stop - 1):
            values, scales = window_values, window_scales
            if tile + 1 >= window_tiles:
                values, scales = history_values, history_scales
            state = absorb(state, shared, tile, values, scales, WINDOW_CODEC, scale, None)
    else:
        for tile in range(first, gl.minimum(stop, window_tiles) - 1):
            state = absorb(state, shared, tile, window_values, window_scales, WINDOW_CODEC, scale, None)
        if history_slots is not None:
            for tile in range(gl.maximum(first, window_tiles - 1), stop - 1):
                state = absorb(state, shared, tile, history_values, history_scales, HISTORY_CODEC, scale, None)
    peak, totals, output = absorb(state, shared, stop - 1, None, None, None, scale, None)

    output_turns = gl.load(turns)
    total = gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, LOGITS))
    total = gl.maximum(total + gl.where(split == 0, gl.exp2(sink - peak), 0.0), 1e-30)
    query.store((output * per_output_row(ROW_FACTOR / total)).to(gl.bfloat16))
    gl.thread_barrier()
    part = token * gl.num_programs(1) + split
    parts += (part * HEADS + first_head) * WIDTH
    for start in gl.static_range(0, WIDTH, ROTATED):
        piece = query.slice(start, ROTATED, 1).load(COPY)
        if log_sums is None and start == WIDTH - ROTATED:
            piece = rotate(piece, output_turns, -1.0)
        gl.store(parts + head_starts + start + columns(ROTATED), piece)
    if log_sums is not None:
        gl.store(log_sums + part * HEADS + heads, peak + gl.log2(total))
