"""The delta rule token by token, for sequences with one certain token: decoding, and verifying drafts."""

import triton
import triton.language as tl

from baton.kernels.deltanet.rule.channel_decay import log_decays
from baton.kernels.deltanet.step import load_span
from baton.kernels.dependent_launch import await_inputs


@triton.jit
def _advance(
    state: tl.tensor, row: tl.tensor, places: tl.tuple, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    GATE_STRIDE: tl.constexpr, FLOOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One token: the next state, and what its query reads there."""
    queries, keys, values, gates, by_channel = places
    # All the loads come first: a change of shape passes a barrier, which a later load would wait behind.
    query, key = tl.load(queries + row * CHANNELS), tl.load(keys + row * CHANNELS)
    value = tl.load(values + row * CHANNELS)
    strength = tl.load(gates + row * GATE_STRIDE)
    if len(by_channel):
        inputs = tl.load(by_channel[0] + row * (HEADS * state.shape[0]))
        strength = tl.sigmoid(strength.to(tl.float32))
        log_decay = log_decays(inputs, by_channel[1], by_channel[2], FLOOR)[:, None]
    else:
        log_decay = tl.load(gates + row * GATE_STRIDE + HEADS)
    query, key = query.to(tl.float32)[:, None], key.to(tl.float32)[:, None]
    state *= tl.exp(log_decay)
    state = tl.fma(key, (strength * (value.to(tl.float32) - tl.sum(state * key, 0)))[None, :], state)
    return state, tl.sum(state * query, 0)


@triton.jit(do_not_specialize=["block_table", "table_stride"])
def recurrent_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    by_channel: tl.tuple,  # for KDA: the decays' inputs, rates and biases
    FLOOR: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BESIDE_SCAN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One sequence, value head and run of the state's columns, which no other program reads or writes.

    The state is read before the launch ahead is over, since that one writes no state that is read here. If it is the
    scan, it writes none of the other inputs either, and the two run side by side.
    """
    runs: tl.constexpr = VALUE_DIM // COLUMNS
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    block_size: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    sequence, head = tl.program_id(0) // (VALUE_HEADS * runs), tl.program_id(0) // runs % VALUE_HEADS
    lanes, columns = tl.arange(0, KEY_DIM), tl.program_id(0) % runs * COLUMNS + tl.arange(0, COLUMNS)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # a spare one, so that this launch ends after the one ahead
        await_inputs(USE_PDL)
        return
    token, start, certain, stop, replayed, source, target, table_row = load_span(spans, sequence)
    if certain - start != 1:
        return
    # Fix the layout. Otherwise a thread takes 4 floats or 8 halves at a time, and the order of every sum follows the
    # pool's dtype.
    cells = tl.max_contiguous((head * KEY_DIM + lanes[:, None]) * VALUE_DIM + columns[None, :], [1, 4])
    state = tl.load(states + source * block_size + cells, source >= 0, 0)
    queries = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + lanes
    values = mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    own_decays: tl.tuple = ()
    if len(by_channel):
        own = head * KEY_DIM + lanes
        own_decays = (by_channel[0] + own, tl.load(by_channel[1] + head), tl.load(by_channel[2] + own))
    places = (queries, queries + KEY_HEADS * KEY_DIM, values, gates + head, own_decays)
    await_inputs(USE_PDL and not BESIDE_SCAN)
    state = state.to(tl.float32)
    row = token + (sequence + 1) * DRAFTS
    out += (token * VALUE_HEADS + head) * VALUE_DIM + columns

    # Between tokens the state is rounded as a snapshot is, so that drafts change no bit.
    stored: tl.constexpr = states.dtype.element_ty
    if DRAFTS > 0:
        for offset in range(-replayed, 0):
            state = _advance(state, row + offset, places, channels, VALUE_HEADS, GATE_STRIDE, FLOOR)[0]
            state = state.to(stored).to(tl.float32)
    state, read = _advance(state, row, places, channels, VALUE_HEADS, GATE_STRIDE, FLOOR)
    tl.store(states + target * block_size + cells, state)
    tl.store(out, read)
    if DRAFTS > 0:
        if (stop - 1) // BLOCK_TOKENS != start // BLOCK_TOKENS:
            following = tl.load(block_table + table_row * table_stride + (stop - 1) // BLOCK_TOKENS).to(tl.int64)
            tl.store(states + following * block_size + cells, state)
        for offset in range(1, stop - start):
            state = state.to(stored).to(tl.float32)
            state, read = _advance(state, row + offset, places, channels, VALUE_HEADS, GATE_STRIDE, FLOOR)
            tl.store(out + offset * VALUE_HEADS * VALUE_DIM, read)
