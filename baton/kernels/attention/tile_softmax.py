"""Attention over a short list of cached rows, whose bits do not depend on how many programs share a token.

Each tile of rows is *weighed* under a peak of its own: a whole number, so that changing the peak later is exact. The
tiles are then *added* in order. With many tokens, one program does both for a token. With few, that would leave the GPU
idle, so programs weigh tiles side by side and store them, and a second kernel adds them, split by channels.
The storage and the second kernel here are the portable ones; Hopper's are in `sparse.hopper_split`.

Logits are in base 2. These kernels are compiled without fused multiply-adds, which the compiler would place
differently in each.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch, hardware
from baton.kernels.attention.segments import LOG2_E, NO_PEAK
from baton.kernels.dependent_launch import release_then_await
from baton.kernels.exact_sum import from_fixed_point, to_fixed_point
from baton.kernels.kv_cache.slot_lists.triton_kernel import look_up_slots
from baton.kernels.sizes import cdiv, next_power_of_2

_FEWEST_SPLITS = 4  # with fewer, storing the tiles costs more than sharing them gains
_PEAK_SLACK = tl.constexpr(8)  # weights may reach 2^8 before a head's peak moves, so outputs are seldom rescaled
_ADDED_CHANNELS = 32


class Tiling(NamedTuple):
    heads: int
    rows: int
    warps: int


class StoredTiles(NamedTuple):
    rows: Tensor  # [T, tiles, rows, width], unpacked
    weights: Tensor  # [T, tiles, heads, rows]
    totals: Tensor  # float32 [T, tiles, 2, heads]: peaks, then sums of weights
    counts: Tensor  # int32 [T]: the tiles that a token has


def tiling_for(queries: Tensor) -> Tiling:
    _, heads, width = queries.shape
    wide = queries.dtype == torch.float32
    if hardware.shared_bytes(queries.device) < hardware.CARDS[9, 0].shared_bytes:
        return Tiling(16, 16 if wide else 32, 4)
    tile_heads = 16 if wide else min(64, max(16, next_power_of_2(heads)))
    return Tiling(tile_heads, 32 if wide else 64, 8 if tile_heads * width >= 16384 else 4)


def split_count(queries: Tensor, tiling: Tiling, pieces: int) -> int:
    """How many programs share a token's work, which has at most so many pieces."""
    programs = max(1, len(queries) * cdiv(queries.shape[1], tiling.heads))
    room = hardware.multiprocessors(queries.device) // programs
    return cdiv(pieces, cdiv(pieces, room)) if room >= _FEWEST_SPLITS else 1


def tile_storage(queries: Tensor, tiling: Tiling, tiles: int) -> StoredTiles:
    tokens, heads, width = queries.shape
    return StoredTiles(
        queries.new_empty(tokens, tiles, tiling.rows, width),
        queries.new_empty(tokens, tiles, heads, tiling.rows),
        queries.new_empty(tokens, tiles, 2, heads, dtype=torch.float32),
        queries.new_empty(tokens, dtype=torch.int32),
    )


def add_stored_tiles(
    stored: StoredTiles,
    tiling: Tiling,
    sinks: Tensor | None,
    rotary: Tensor | None,
    positions: Tensor,
    outputs: Tensor,
) -> None:
    """With a rotary table, outputs are turned back from their positions."""
    (tokens, heads, width), early = outputs.shape, dependent_launch.supported(outputs.device)
    channels, rotated = min(width, _ADDED_CHANNELS), 0 if rotary is None else rotary.shape[1]
    _add_kernel[width // channels, cdiv(heads, tiling.heads), tokens](
        *stored, stored.rows.shape[1], sinks, rotary, positions, outputs, heads, width, rotated, *tiling[:2], channels,
        early, launch_pdl=early, enable_fp_fusion=False,
    )  # fmt: skip


@triton.jit
def paged_slots(blocks: tl.tensor, entries: tl.tensor, count: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The slots of one sequence's rows, given `Paged.layout`; -1 for those that a token does not see."""
    return look_up_slots(blocks, (entries + 1) * LAYOUT[2] - 1, (entries >= LAYOUT[3]) & (entries < count), LAYOUT[0])


@triton.jit
def tile_peak(highest: tl.tensor, scales: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(highest * scales), NO_PEAK)


@triton.jit
def weigh(logits: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, its peak and its total."""
    peak = tile_peak(tl.max(logits, 1), scales)
    weights = tl.exp2(tl.fma(logits, scales[:, None], -peak[:, None]))
    return weights, peak, from_fixed_point(tl.sum(to_fixed_point(weights), 1))


@triton.jit
def start_from_sinks(sinks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total before any tile."""
    peak = tile_peak(sinks, LOG2_E)
    return peak, tl.exp2(sinks * LOG2_E - peak)


@triton.jit
def add_totals(running: tl.tuple, tile: tl.tuple) -> tuple[tl.tensor, ...]:
    """From two (peak, total): the new pair, and the factors for the output so far and for the tile's weights."""
    peak = tl.where(tile[0] > running[0] + _PEAK_SLACK, tile[0], running[0])
    decay, factor = tl.exp2(running[0] - peak), tl.exp2(tile[0] - peak)
    return peak, running[1] * decay + tile[1] * factor, decay, factor


@triton.jit
def inverse_total(total: tl.tensor) -> tl.tensor:
    """A token that sees no row gets zeros."""
    return 1 / tl.maximum(total, 1e-30)


@triton.jit
def initial_state(sinks: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    if sinks is None:
        peak, total = tl.full(heads.shape, NO_PEAK, tl.float32), tl.zeros(heads.shape, tl.float32)
    else:
        peak, total = start_from_sinks(tl.load(sinks + heads, heads < HEADS, 0.0))
    return peak, total, tl.zeros((heads.shape[0], CHANNELS), tl.float32)


@triton.jit
def _add(state: tl.tuple, peak: tl.tensor, total: tl.tensor, weights: tl.tensor, rows: tl.tensor) -> tl.tuple:
    peak, total, decay, factor = add_totals(state, (peak, total))
    weights *= factor.to(weights.dtype)[:, None]
    return peak, total, tl.dot(weights, rows, state[2] * decay[:, None], input_precision="ieee")


@triton.jit
def take_tile(
    state: tl.tuple,
    logits: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    stored: tl.tuple,
    place: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """Weigh a tile. Add it to `state` or, given the tensors of `StoredTiles`, store it as their tile `place`."""
    weights, peak, total = weigh(tl.where(slots >= 0, logits, -float("inf")), scales)
    if len(stored) == 0:
        state = _add(state, peak, total, weights.to(rows.dtype), rows)
    else:
        ROWS: tl.constexpr = rows.shape[0]
        entries, inside = tl.arange(0, ROWS), heads < HEADS
        cells = (place * ROWS + entries[:, None]) * rows.shape[1] + tl.arange(0, rows.shape[1])
        tl.store(stored[0] + cells, rows, tl.min(heads) == 0)
        tl.store(stored[1] + (place * HEADS + heads[:, None]) * ROWS + entries, weights, inside[:, None])
        tl.store(stored[2] + 2 * place * HEADS + heads, peak, inside)
        tl.store(stored[2] + (2 * place + 1) * HEADS + heads, total, inside)
    return state


@triton.jit
def load_turns(
    rotary: tl.tensor, position: tl.tensor, first: tl.tensor, CHANNELS: tl.constexpr, ROTATED: tl.constexpr
) -> tl.tuple:
    """Cosines and sines for a run of channels. `first` counts from the first rotated one."""
    columns = first + 2 * tl.arange(0, CHANNELS // 2)[None, :]
    turns = rotary + position.to(tl.int64) * ROTATED + columns
    return tl.load(turns, columns >= 0, 1.0), tl.load(turns + 1, columns >= 0, 0.0)


@triton.jit
def turn_back(output: tl.tensor, turns: tl.tuple) -> tl.tensor:
    cos, sin = turns
    even, odd = output.to(tl.float32).reshape(output.shape[0], output.shape[1] // 2, 2).split()
    return tl.join(even * cos + odd * sin, odd * cos - even * sin).reshape(output.shape)


@triton.jit(do_not_specialize=["tiles", "positions"])
def _add_kernel(
    rows: tl.tensor,
    weights: tl.tensor,
    totals: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    first, token = tl.program_id(0) * CHANNELS, tl.program_id(2).to(tl.int64)
    heads, entries = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, TILE_ROWS)
    channels, held = first + tl.arange(0, CHANNELS), tl.minimum(heads, HEADS - 1) if HEADS % TILE_HEADS else heads
    rows += (token * tiles * TILE_ROWS + entries[:, None]) * WIDTH + channels
    weights += (token * tiles * HEADS + held[:, None]) * TILE_ROWS + entries
    totals += token * tiles * 2 * HEADS + held
    state = initial_state(sinks, heads, HEADS, CHANNELS)
    release_then_await(USE_PDL)
    count = tl.load(counts + token)
    if rotary is not None:
        turns = load_turns(rotary, tl.load(positions + token), first - (WIDTH - ROTATED), CHANNELS, ROTATED)
    for tile in tl.range(count, num_stages=6):
        peak, total = tl.load(totals + tile * 2 * HEADS), tl.load(totals + (tile * 2 + 1) * HEADS)
        shares = tl.load(weights + tile * (HEADS * TILE_ROWS))
        state = _add(state, peak, total, shares, tl.load(rows + tile * (TILE_ROWS * WIDTH)))
    output = (state[2] * inverse_total(state[1])[:, None]).to(outputs.dtype.element_ty)
    if rotary is not None:
        output = turn_back(output, turns)
    tl.store(outputs + (token * HEADS + heads[:, None]) * WIDTH + channels, output, (heads < HEADS)[:, None])
