"""The second kernel of `hopper_split`. A program adds a token's weighted rows, for some heads and channels."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton.kernels.attention.segments import NO_PEAK
from baton.kernels.attention.sparse.hopper_queries import rotate
from baton.kernels.attention.sparse.hopper_runs import load_run, per_row, unpack_run
from baton.kernels.attention.sparse.hopper_tiles import (
    ROTATED,
    ROW_FACTOR,
    TILE,
    WIDTH,
    history_list,
    list_slots,
    row_counts,
)
from baton.kernels.attention.sparse.hopper_weigh import as_stored, weight_offsets
from baton.kernels.attention.tile_softmax import add_totals, inverse_total, start_from_sinks
from baton.kernels.dependent_launch import await_previous, release_dependents


class Adding(NamedTuple):
    heads: int  # to a program
    channels: int
    held: int  # tiles in shared memory
    fetched: int  # tiles whose rows are in flight together
    added: int  # and whose weights are


@gluon.constexpr_function
def _output_layout(heads: int, channels: int) -> gl.NVMMADistributedLayout:
    if heads == TILE.value:
        return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, channels, 16])
    return gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8])


@gluon.jit(do_not_specialize=["positions", "table_stride", "sequences", "tiles"])
def add_kernel(
    positions: gl.tensor,
    window: gl.tuple,
    window_slots: gl.tensor,
    history: gl.tuple,
    history_slots: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    weights: gl.tensor,
    totals: gl.tensor,
    tiles: gl.tensor,
    sinks: gl.tensor,
    rotary: gl.tensor,
    outputs: gl.tensor,
    SHAPE: gl.constexpr,
    ADDING: gl.constexpr,
) -> None:
    """It starts once `weigh_kernel` has awaited its inputs, so only that kernel's results must be waited for."""
    WINDOW_CODEC: gl.constexpr = SHAPE.window_codec
    HISTORY_CODEC: gl.constexpr = SHAPE.history_codec
    PAGED: gl.constexpr = SHAPE.paged
    HEADS: gl.constexpr = ADDING.heads
    CHANNELS: gl.constexpr = ADDING.channels
    OUTPUT: gl.constexpr = _output_layout(HEADS, CHANNELS)
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(128, 2 * CHANNELS), 16, rank=2)
    release_dependents(True)
    token, first = gl.program_id(2).to(gl.int64), gl.program_id(0) * CHANNELS
    rows = gl.allocate_shared_memory(gl.bfloat16, [ADDING.held, TILE, CHANNELS], LAYOUT)
    heads = gl.program_id(1) * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, OUTPUT))
    read = gl.minimum(heads, SHAPE.heads - 1) if SHAPE.heads % HEADS else heads
    channels = first + gl.arange(0, CHANNELS, gl.SliceLayout(0, OUTPUT))[None, :]
    window_count, history_count, count = row_counts(window_slots, positions, token, SHAPE)
    window_slots += token * SHAPE.window_count
    if history_slots is not None:
        history_slots = history_list(history_slots, table_stride, sequences, token, SHAPE)
    if rotary is not None:
        turns = rotary + gl.load(positions + token).to(gl.int64) * ROTATED + channels - (WIDTH - ROTATED)
        turns = gl.load(turns, channels >= WIDTH - ROTATED, 0.0)
    peak = gl.full([HEADS], NO_PEAK, gl.float32, gl.SliceLayout(1, OUTPUT))
    total = gl.zeros_like(peak)
    if sinks is not None:
        peak, total = start_from_sinks(gl.load(sinks + read))
    state = peak, total, gl.zeros([HEADS, CHANNELS], gl.float32, OUTPUT)
    stored = weights + token * tiles * (SHAPE.heads * TILE), totals + token * tiles * (SHAPE.heads * 2)
    window_tiles = gl.cdiv(window_count, TILE)
    for start in range(0, count, ADDING.held):
        stop = gl.minimum(start + ADDING.held, count)
        FETCHED: gl.constexpr = min(ADDING.fetched, (SHAPE.window_count + TILE - 1) // TILE)
        listed = window, window_slots, window_count
        _unpack(rows, listed, first, start, gl.minimum(stop, window_tiles), FETCHED, WINDOW_CODEC, None)
        if history_slots is not None:
            older, base = (history, history_slots, history_count), start - window_tiles
            _unpack(rows, older, first, base, stop - window_tiles, ADDING.fetched, HISTORY_CODEC, PAGED)
        hopper.fence_async_shared()
        gl.thread_barrier()
        await_previous(True)
        for tile in range(start, stop, ADDING.added):
            state = _add(state, rows, stored, read, start, tile, stop, ADDING.added, SHAPE.heads)
        gl.thread_barrier()
    output = (state[2] * (inverse_total(state[1]) * ROW_FACTOR)[:, None]).to(gl.bfloat16)
    if rotary is not None and first + CHANNELS > WIDTH - ROTATED:
        output = gl.where(channels >= WIDTH - ROTATED, rotate(output, turns, -1.0), output)
    gl.store(outputs + (token * SHAPE.heads + heads[:, None]) * WIDTH + channels, output, heads[:, None] < SHAPE.heads)


@gluon.jit
def _unpack(
    rows: gl.shared_memory_descriptor,
    listed: gl.tuple,
    first: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    FETCHED: gl.constexpr,
    CODEC: gl.constexpr,
    PAGED: gl.constexpr,
) -> None:
    """Channels from `first` of a list's tiles [start, stop). Places count from `start`, which may be negative."""
    CHANNELS: gl.constexpr = rows.shape[2]
    source, slots, count = listed
    count = gl.minimum(count, stop * TILE)
    for tile in range(gl.maximum(start, 0), stop, FETCHED):
        chosen: gl.tuple = ()
        for later in gl.static_range(FETCHED):
            chosen += (list_slots(slots, count, (tile + later) * TILE + gl.arange(0, TILE, per_row(CHANNELS)), PAGED),)
        packed: gl.tuple = ()
        for later in gl.static_range(FETCHED):
            packed += (load_run(source, chosen[later], first, CHANNELS, CODEC, True),)
        for later in gl.static_range(FETCHED):
            if tile + later < stop:
                rows.index(tile + later - start).store(unpack_run(packed[later], first, CODEC))


@gluon.jit
def _add(
    state: gl.tuple,
    rows: gl.shared_memory_descriptor,
    stored: gl.tuple,
    heads: gl.tensor,
    start: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    COUNT: gl.constexpr,
    HEADS: gl.constexpr,
) -> gl.tuple:
    """Add COUNT tiles from `first`. Those from `stop` on repeat the last, with no weight."""
    peak, total, output = state
    OUTPUT: gl.constexpr = output.type.layout
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUTPUT, 2)
    offsets, _ = weight_offsets(heads)
    loaded: gl.tuple = ()
    for later in gl.static_range(COUNT):
        tile = gl.minimum(first + later, stop - 1)
        pair = gl.load(stored[1].to(gl.pointer_type(gl.int64)) + tile * HEADS + heads)
        loaded += ((pair, gl.load(stored[0] + tile * (HEADS * TILE) + offsets)),)
    gl.thread_barrier()  # otherwise ptxas would delay each load until just before its use
    for later in gl.static_range(COUNT):
        pair, shares = loaded[later]
        own_peak, own_total = pair.to(gl.int32), (pair >> 32).to(gl.int32)
        own_peak, own_total = own_peak.to(gl.float32, bitcast=True), own_total.to(gl.float32, bitcast=True)
        own_peak = gl.where(first + later < stop, own_peak, -float("inf"))
        peak, total, decays, factors = add_totals((peak, total), (own_peak, own_total))
        shares = gl.convert_layout(as_stored(shares), WEIGHTS, assert_trivial=True)
        factors = gl.convert_layout(factors.to(gl.bfloat16), gl.SliceLayout(1, WEIGHTS), assert_trivial=True)
        shares, output = shares * factors[:, None], output * decays[:, None]
        run = rows.index(gl.minimum(first + later, stop - 1) - start)
        if heads.shape[0] == TILE:
            output = hopper.warpgroup_mma(shares, run, output)
        else:
            output = hopper.mma_v2(shares, run.load(gl.DotOperandLayout(1, OUTPUT, 2)), output)
    return peak, total, output
