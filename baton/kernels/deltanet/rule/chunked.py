"""The delta rule as matrix products, for sequences with several certain tokens.

In a chunk that starts from state S, let d[i] be the decay up to and including token i, D[i, j] = d[i] / d[j], and b the
write strengths. With W = (I + strictly_lower(b D K K'))^-1 diag(b) and R = lower(D Q K'), the tokens write
U = W (V - d K S), read d Q S + R U, and leave the state d[-1] S + (D[-1] K)' U. W and R do not depend on S, so one
kernel makes them for all chunks at once, and a second walks each sequence.
"""

import triton
import triton.language as tl

from baton.kernels.deltanet.rule.channel_decay import decayed_products, log_decays
from baton.kernels.deltanet.step import load_span
from baton.kernels.dependent_launch import await_inputs


@triton.jit
def _invert(lower: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, by doubling the diagonal blocks. A power series would cancel badly when keys are alike."""
    size: tl.constexpr = lower.shape[0]
    apart = tl.arange(0, size)[:, None] ^ tl.arange(0, size)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(OPERAND)
    negated = (-lower).to(OPERAND)
    for level in tl.static_range(1, 6):
        if (1 << level) < size:
            corners = tl.where((apart >> level) == 1, negated, 0.0).to(OPERAND)
            half = tl.dot(corners, inverse, input_precision="ieee").to(OPERAND)
            inverse += tl.dot(inverse, half, input_precision="ieee").to(OPERAND)  # only where it held zeros
    return inverse


@triton.jit
def solve_kernel(
    mixed: tl.tensor,
    gates: tl.tensor,
    by_channel: tl.tuple,
    FLOOR: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    matrices: tl.tensor,
    decays: tl.tensor,
    decayed: tl.tensor,
    spans: tl.tensor,
    tiles: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One chunk and value head: W and R to `matrices`, and d and D[-1] to `decays`.

    With KDA's decays `by_channel`, `decayed_products` fills `decays` and `decayed`.
    """
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    chunk, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    await_inputs(USE_PDL)
    sequence, index = tl.load(tiles + 2 * chunk), tl.load(tiles + 2 * chunk + 1)
    token, start, certain, stop, replayed, _, _, _ = load_span(spans, sequence)
    first = ((start - replayed) // CHUNK + index) * CHUNK
    if (certain - start <= 1) | (first >= stop):
        return
    steps = tl.arange(0, TILE)
    present = (steps < CHUNK) & (first + steps >= start - replayed) & (first + steps < stop)
    row = token + (sequence + 1) * DRAFTS + (first - start)
    mixed += row * channels + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    cells = steps[:, None] * channels + tl.arange(0, KEY_DIM)[None, :]
    query = tl.load(mixed + cells, present[:, None], 0)
    key = tl.load(mixed + KEY_HEADS * KEY_DIM + cells, present[:, None], 0)
    gates += (row + steps) * GATE_STRIDE + head
    strength, item = tl.load(gates, present, 0), tl.program_id(0).to(tl.int64)
    # The inverse's entries are at most 1 in size, so float16 holds them, with three more bits than bfloat16.
    operand: tl.constexpr = tl.float32 if key.dtype == tl.float32 else tl.float16
    if len(by_channel):
        lanes = head * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
        inputs = tl.load(by_channel[0] + (row + steps[:, None]) * (VALUE_HEADS * KEY_DIM) + lanes, present[:, None], 0)
        log_decay = log_decays(inputs, tl.load(by_channel[1] + head), tl.load(by_channel[2] + lanes), FLOOR)
        strength, log_decay = tl.where(present, tl.sigmoid(strength.to(tl.float32)), 0), log_decay * present[:, None]
        scores, overlaps = decayed_products(
            query, key, log_decay, decayed + item * 3 * TILE * KEY_DIM, decays + item * KEY_DIM, operand
        )
    else:
        log_decay = tl.cumsum(tl.load(gates + VALUE_HEADS, present, 0), 0)
        whole = tl.sum(tl.where(steps == TILE - 1, log_decay, 0))
        tl.store(decays + item * 2 * TILE + steps, tl.exp(log_decay))
        tl.store(decays + (item * 2 + 1) * TILE + steps, tl.exp(whole - log_decay))
        gaps = tl.where(steps[:, None] >= steps[None, :], log_decay[:, None] - log_decay[None, :], float("-inf"))
        between = tl.exp(gaps)
        scores = tl.dot(query, key.T, input_precision="ieee") * between
        overlaps = tl.dot(key, key.T, input_precision="ieee") * between

    matrices += item * 2 * TILE * TILE + steps[:, None] * TILE + steps[None, :]
    tl.store(matrices + TILE * TILE, scores)
    inverse = _invert(tl.where(steps[:, None] > steps[None, :], overlaps * strength[:, None], 0), operand)
    tl.store(matrices, inverse.to(tl.float32) * strength[None, :])


@triton.jit(do_not_specialize=["block_table", "table_stride"])
def scan_kernel(
    mixed: tl.tensor,
    matrices: tl.tensor,
    decays: tl.tensor,
    decayed: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    first_chunks: tl.tensor,
    sequences: tl.tensor,
    sequence_count: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One value head and run of the state's columns, for a share of the sequences.

    Everything is transposed, so that each product's result is the next one's left operand and stays in registers.
    """
    runs: tl.constexpr = VALUE_DIM // COLUMNS
    channels: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    block_size: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    operand: tl.constexpr = mixed.dtype.element_ty
    head, first_column = tl.program_id(0) // runs, tl.program_id(0) % runs * COLUMNS
    steps, lanes, columns = tl.arange(0, TILE), tl.arange(0, KEY_DIM), tl.arange(0, COLUMNS)
    states += head * KEY_DIM * VALUE_DIM + first_column
    state_cells = lanes[None, :] * VALUE_DIM + columns[:, None]
    key_cells = steps[:, None] * channels + lanes[None, :]
    square = steps[:, None] * TILE + steps[None, :]
    queries = mixed + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    values = mixed + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + first_column
    out += head * VALUE_DIM + first_column

    await_inputs(USE_PDL)
    turn, turns = tl.program_id(1), tl.load(sequence_count)
    while turn < turns:
        sequence = tl.load(sequences + turn)
        token, start, _, stop, replayed, source, _, table_row = load_span(spans, sequence)
        state = tl.load(states + source * block_size + state_cells, source >= 0, 0).to(tl.float32)
        origin = (start - replayed) // CHUNK * CHUNK
        first_chunk = tl.load(first_chunks + sequence).to(tl.int64)
        for index in tl.range(tl.cdiv(stop - origin, CHUNK), num_stages=STAGES):
            first = origin + index * CHUNK
            end = tl.minimum(first + CHUNK, stop)
            present = ((steps >= start - replayed - first) & (steps < end - first))[:, None]
            row = (token + (sequence + 1) * DRAFTS + (first - start)) * channels
            solved = (first_chunk + index) * VALUE_HEADS + head
            if decayed is None:
                query = tl.load(queries + row + key_cells, present, 0)
                key = tl.load(queries + KEY_HEADS * KEY_DIM + row + key_cells, present, 0)
                recalling = key
                decay = tl.load(decays + solved * 2 * TILE + steps)[None, :]
                remaining = tl.load(decays + (solved * 2 + 1) * TILE + steps)[None, :]
                whole = tl.load(decays + solved * 2 * TILE + TILE - 1)
            else:  # the decays are already in the queries and keys
                cells = decayed + solved * 3 * TILE * KEY_DIM + (steps[:, None] * KEY_DIM + lanes[None, :])
                query, recalling, key = (
                    tl.load(cells),
                    tl.load(cells + TILE * KEY_DIM),
                    tl.load(cells + 2 * TILE * KEY_DIM),
                )
                decay, remaining, whole = 1.0, 1.0, tl.load(decays + solved * KEY_DIM + lanes)[None, :]
            value = tl.load(values + row + (steps[:, None] * channels + columns[None, :]), present, 0)
            writes = tl.load(matrices + solved * 2 * TILE * TILE + square)
            reads = tl.load(matrices + (solved * 2 + 1) * TILE * TILE + square)

            rounded = state.to(operand)
            recalled = (tl.dot(rounded, recalling.T, input_precision="ieee") * -decay).to(operand)
            read = tl.dot(rounded, query.T, input_precision="ieee") * decay
            # Values get a product of their own, because only operands are fetched ahead through shared memory.
            written = tl.dot(value.T, writes.T, input_precision="ieee")
            written = tl.dot(recalled, writes.T, written, input_precision="ieee")
            read = tl.dot(written.to(operand), reads.T, read, input_precision="ieee")
            state = tl.dot((written * remaining).to(operand), key, state * whole, input_precision="ieee")
            state = state.to(states.dtype.element_ty).to(tl.float32)  # as it would be if a step ended here
            tl.store(
                out + (token + (first - start)) * VALUE_HEADS * VALUE_DIM
                + (steps[None, :] * (VALUE_HEADS * VALUE_DIM) + columns[:, None]),
                read,
                ((steps >= start - first) & (steps < end - first))[None, :],
            )  # fmt: skip
            if (end > start) & ((end == stop) | (end % BLOCK_TOKENS == 0)):
                block = tl.load(block_table + table_row * table_stride + first // BLOCK_TOKENS).to(tl.int64)
                tl.store(states + block * block_size + state_cells, state)
        turn += tl.num_programs(1)
