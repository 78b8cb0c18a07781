"""The warp group of `hopper_stream` that fetches listed rows and unpacks them into the ring.

Packed rows pass through shared memory, 256 bytes of each at a time, and the next part is in flight while one is
unpacked. Loads into registers cannot run ahead like that: ptxas makes the use of one wait for all of them.
Where a format has a bfloat16 tail, it is copied as it is, and then every row's last 64 channels are at full size.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from baton.kernels.attention.sparse.hopper_tiles import (
    ROTATED,
    ROW_FACTOR,
    TILE,
    WIDTH,
    history_list,
    row_counts,
    row_words,
    scale_words,
    tile_slots,
)
from baton.kernels.attention.sparse.hopper_unpack import fp4_factors, fp8_factors, unpack_fp4, unpack_fp8

_PART_WORDS = gl.constexpr(64)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_CODE_COPY = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
_SCALE_COPY = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
_PER_ROW = gl.constexpr(gl.SliceLayout(1, _CODE_COPY.value))


class Ring(NamedTuple):
    """A program's nth tile, counted across its items, is its turn n and lies in stage n % 2."""

    rows: gl.shared_memory_descriptor
    masks: gl.shared_memory_descriptor  # by stage: minus infinity for an absent row, or else zero
    weights: gl.shared_memory_descriptor  # one buffer or, where a tile's keys lie in it first, one a stage
    decays: gl.shared_memory_descriptor  # what each head's output is multiplied by before the tile is added
    norms: gl.shared_memory_descriptor  # and after an item's last
    filled: gl.shared_memory_descriptor  # barriers by stage: the rows are unpacked
    scored: gl.shared_memory_descriptor  # barrier: weights and decays are written
    added: gl.shared_memory_descriptor  # barrier: they have been used
    drained: gl.shared_memory_descriptor  # barriers by stage: it may be filled again


class Work(NamedTuple):
    items: gl.tensor
    positions: gl.tensor
    window_slots: gl.tensor


class Staging(NamedTuple):
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


@gluon.jit
def place(item: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """An item's token and its first head."""
    HEAD_TILES: gl.constexpr = (SHAPE.heads + TILE - 1) // TILE
    return (item // HEAD_TILES).to(gl.int64), item % HEAD_TILES * TILE


@gluon.jit
def allocate_staging() -> Staging:
    codes = gl.allocate_shared_memory(gl.int32, [TILE, _PART_WORDS], _SWIZZLED)
    return Staging(codes, gl.allocate_shared_memory(gl.int32, [TILE, 8], _FLAT))


@gluon.jit
def gather(
    ring: Ring,
    work: Work,
    staging: Staging,
    window: gl.tuple,  # values and scales
    history: gl.tuple,
    keys: gl.tensor,
    history_slots: gl.tensor,  # lists or, with `SHAPE.paged`, a block table
    table_stride: gl.tensor,
    sequences: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    WINDOW_CODEC: gl.constexpr = SHAPE.window_codec
    HISTORY_CODEC: gl.constexpr = SHAPE.history_codec
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, _ = place(item, SHAPE)
        window_count, history_count, stop = row_counts(work.window_slots, work.positions, token, SHAPE)
        lists: gl.tuple = ((work.window_slots + token * SHAPE.window_count, window_count),)
        if history_slots is not None:
            lists += ((history_list(history_slots, table_stride, sequences, token, SHAPE), history_count),)
        slots, coming = tile_slots(lists, 0, _PER_ROW, SHAPE), tile_slots(lists, 1, _PER_ROW, SHAPE)
        _request(staging, window, slots, 0, WINDOW_CODEC)
        for tile in range(stop):
            later = tile_slots(lists, tile + 2, _PER_ROW, SHAPE)
            next_tile = coming, tile + 1 < stop, (tile + 1) * TILE >= window_count
            if history_slots is None:
                _fill(ring, staging, turn, window, keys, slots, next_tile, None, WINDOW_CODEC, SHAPE)
            elif tile * TILE < window_count:
                _fill(ring, staging, turn, window, keys, slots, next_tile, history, WINDOW_CODEC, SHAPE)
            else:
                _fill(ring, staging, turn, history, keys, slots, next_tile, None, HISTORY_CODEC, SHAPE)
            slots, coming = coming, later
            turn += 1


@gluon.jit
def _fill(
    ring: Ring,
    staging: Staging,
    turn: gl.tensor,
    source: gl.tuple,
    keys: gl.tensor,
    slots: gl.tensor,
    next_tile: gl.tuple,
    next_source: gl.tuple,
    CODEC: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """Unpack a tile whose first part has been requested, and request the next tile's."""
    PARTS: gl.constexpr = CODEC[0] // 4
    NEXT_CODEC: gl.constexpr = SHAPE.history_codec
    coming, more, source_ends = next_tile
    stage = turn & 1
    rows = ring.rows.index(stage)
    for part in gl.static_range(PARTS):
        async_copy.wait_group(0)
        gl.thread_barrier()
        packed = _read_fp8(staging, part, CODEC) if CODEC[0] == 8 else _read_fp4(staging, CODEC)
        gl.thread_barrier()
        if part + 1 < PARTS:
            _request(staging, source, slots, part + 1, CODEC)
        elif more:
            if next_source is not None and source_ends:
                _request(staging, next_source, coming, 0, NEXT_CODEC)
            else:
                _request(staging, source, coming, 0, CODEC)
        if part == 0:
            mbarrier.wait(ring.drained.index(stage), (turn >> 1 & 1) ^ 1)
            ring.masks.index(stage).store(gl.where(slots >= 0, 0.0, -float("inf")).to(gl.bfloat16))
            if keys is not None:
                _request_rotated(ring.weights.index(stage), keys, slots, ROTATED // 2)
            if CODEC[4]:
                _request_rotated(rows, source[0], slots, row_words(CODEC))
        if CODEC[0] == 8:
            _unpack_fp8(packed, rows, part, CODEC)
        else:
            _unpack_fp4(packed, rows, CODEC)
    if SHAPE.has_full_tails and not CODEC[4]:
        tail = rows.slice(WIDTH - ROTATED, ROTATED, 1)
        tail.store(tail.load(_by_row(32)) * gl.full([], ROW_FACTOR, gl.bfloat16))
    fence_async_shared()
    gl.thread_barrier()
    mbarrier.arrive(ring.filled.index(stage))


@gluon.jit
def _request(staging: Staging, source: gl.tuple, slots: gl.tensor, PART: gl.constexpr, CODEC: gl.constexpr) -> None:
    """The first part brings all of a row's scales. Filling unused words with zeros would cost as much as copying."""
    values, scales = source
    if PART and CODEC[4]:
        _copy(staging.codes.slice(0, 32, 1), values, slots, row_words(CODEC), _PART_WORDS, 32, _CODE_COPY)
        _copy(staging.codes.slice(32, 16, 1), values, slots, row_words(CODEC), _PART_WORDS + 32, 16, _CODE_COPY)
    else:
        _copy(staging.codes, values, slots, row_words(CODEC), PART * _PART_WORDS, _PART_WORDS, _CODE_COPY)
    if PART == 0:
        _copy(staging.scales, scales, slots, scale_words(CODEC), 0, scale_words(CODEC), _SCALE_COPY)
    async_copy.commit_group()


@gluon.jit
def _request_rotated(
    target: gl.shared_memory_descriptor, rows: gl.tensor, slots: gl.tensor, ROW_WORDS: gl.constexpr
) -> None:
    """Rows' last 64 channels, in bfloat16, go straight to the last 64 of `target`. The second part awaits them."""
    WORDS: gl.constexpr = ROTATED // 2
    RUNS: gl.constexpr = target.shape[1] // ROTATED
    last_run = target._reinterpret(gl.int32, [RUNS, TILE, WORDS], _SWIZZLED).index(RUNS - 1)
    _copy(last_run, rows, slots, ROW_WORDS, ROW_WORDS - WORDS, WORDS, _CODE_COPY)
    async_copy.commit_group()


@gluon.jit
def _copy(
    target: gl.shared_memory_descriptor,
    rows: gl.tensor,
    slots: gl.tensor,
    STRIDE: gl.constexpr,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Start copying up to COUNT words of each row. Absent rows, and the rest of `target`, become zeros."""
    slots = gl.convert_layout(slots, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    words = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    pointers = rows.to(gl.pointer_type(gl.int32)) + slots.to(gl.uint32).to(gl.int64) * STRIDE + FIRST + words
    async_copy.async_copy_global_to_shared(target, pointers, (slots >= 0) & (words < COUNT))


@gluon.constexpr_function
def _by_row(adjacent: int) -> gl.BlockedLayout:
    """A warp's threads take different rows, which the swizzle spreads over the banks."""
    return gl.BlockedLayout([1, adjacent], [32, 1], [2, 2], [0, 1])


@gluon.jit
def _read_fp8(staging: Staging, PART: gl.constexpr, CODEC: gl.constexpr) -> gl.tuple:
    """Runs of 64 channels as [row, segment of 32 channels, word], and each row's scales for them in one integer."""
    SKIPPED_BITS: gl.constexpr = PART * 256 // CODEC[1] * (32 if CODEC[3] else 8)
    runs: gl.tuple = ()
    for run in gl.static_range(3 if PART and CODEC[4] else 4):
        runs += (staging.codes.slice(run * 16, 16, 1).load(_by_row(8)).reshape(TILE, 2, 8),)
    scales = staging.scales._reinterpret(gl.int64, [TILE, 4], _FLAT).slice(SKIPPED_BITS // 64, 1, 1).load(_by_row(1))
    return runs, scales >> SKIPPED_BITS % 64


@gluon.jit
def _unpack_fp8(packed: gl.tuple, rows: gl.shared_memory_descriptor, PART: gl.constexpr, CODEC: gl.constexpr) -> None:
    runs, scales = packed
    SEGMENTS: gl.constexpr = gl.SliceLayout(2, runs[0].type.layout)
    scales = gl.convert_layout(scales.reshape(TILE), gl.SliceLayout(1, SEGMENTS), assert_trivial=True)[:, None]
    unpacked: gl.tuple = ()
    for run in gl.static_range(len(runs)):
        blocks = (run * 64 + gl.arange(0, 2, gl.SliceLayout(0, SEGMENTS))[None, :] * 32) // CODEC[1]
        exponents = (scales >> (blocks * 32 + 23 if CODEC[3] else blocks * 8)).to(gl.int32) & 0xFF
        numbers = unpack_fp8(runs[run], fp8_factors(exponents)[:, :, None])
        unpacked += (numbers.reshape(TILE, 64),)
    # The compiler puts a barrier between any two stores, so they are as wide as they can be.
    front = _side_by_side(unpacked[0], unpacked[1])
    if len(runs) == 4:
        rows.slice(PART * 256, 256, 1).store(_side_by_side(front, _side_by_side(unpacked[2], unpacked[3])))
    else:
        rows.slice(PART * 256, 128, 1).store(front)
        rows.slice(PART * 256 + 128, 64, 1).store(unpacked[2])


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute((0, 2, 1)).reshape(TILE, 2 * left.shape[1])


@gluon.jit
def _read_fp4(staging: Staging, CODEC: gl.constexpr) -> gl.tuple:
    """For each half of the channels, [row, segment of 32 channels, word] and each segment's one or two scales."""
    if CODEC[2]:
        scales = staging.scales._reinterpret(gl.uint8, [TILE, 32], _FLAT)
    else:
        scales = staging.scales._reinterpret(gl.uint16, [TILE, 16], _FLAT)
    halves: gl.tuple = ()
    for half in gl.static_range(2):
        codes = staging.codes.slice(half * 32, 32, 1).load(_by_row(16)).reshape(TILE, 8, 4)
        halves += ((codes, scales.slice(half * 8, 8, 1).load(_by_row(4))),)
    return halves


@gluon.jit
def _unpack_fp4(halves: gl.tuple, rows: gl.shared_memory_descriptor, CODEC: gl.constexpr) -> None:
    WORDS: gl.constexpr = halves[0][0].type.layout
    for half in gl.static_range(2):
        codes, scales = halves[half]
        scales = gl.convert_layout(scales, gl.SliceLayout(2, WORDS), assert_trivial=True).to(gl.int32)[:, :, None]
        if not CODEC[2]:
            words = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, WORDS)))[None, :][:, None, :]
            scales = gl.where(words < 2, scales, scales >> 8)
        rows.slice(half * 256, 256, 1).store(unpack_fp4(codes, fp4_factors(scales, CODEC)).reshape(TILE, 256))
