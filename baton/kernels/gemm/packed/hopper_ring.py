"""The loop of `hopper`'s kernel, over a ring of stages in shared memory.

Widening takes about as long as reading. So a multiprocessor runs several programs, and one widens while another's
products run.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.packed.hopper_tiling import Tiling
from baton.kernels.gemm.packed.layout import WORDS, Encoding
from baton.kernels.gemm.packed.widening import thread_words, widen

VECTOR = gl.constexpr(8)  # columns that a thread copies at once


class Shape(NamedTuple):
    experts: int
    rows: int
    depth: int
    steps: int
    split_steps: int
    visits: int
    encoding: Encoding


@gluon.constexpr_function
def product_layout(tile: Tiling) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tile.folded * tile.tokens, 16])


@gluon.constexpr_function
def row_layout(rows: int, columns: int, each: int, warps: int) -> gl.BlockedLayout:
    """Eight threads cover a cache line. No more share a row than must, since each row costs a thread an address."""
    across = min(32, columns // each, max(8, 32 * warps // rows))
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _word_layout(rows: int, warps: int) -> gl.DistributedLinearLayout:
    """A thread has four words of each row whose weights it gives the tensor core."""
    runs, warp_bits = [[16 << bit, 0] for bit in range((rows // 16).bit_length() - 1)], warps.bit_length() - 1
    registers, lanes = [[0, 1], [0, 2], [8, 0], *runs[warp_bits:]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, runs[:warp_bits], [], [rows, WORDS.value])


@gluon.constexpr_function
def _has_whole_stages(shape: Shape, tile: Tiling) -> bool:
    columns = tile.in_turn * tile.apart * tile.folded * shape.split_steps * shape.encoding.step
    return columns == shape.depth and shape.split_steps % tile.slabs == 0


@gluon.jit
def sum_products(
    x: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    expert: gl.tensor,
    row: gl.tensor,
    order: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    AWAITS: gl.constexpr,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """[folded * rows, folded * tokens]. If it AWAITS the kernels ahead, it first fills the ring with weights."""
    ROWS: gl.constexpr = TILE.folded * TILE.rows
    TOKENS: gl.constexpr = TILE.folded * TILE.tokens
    SLABS: gl.constexpr = TILE.slabs
    STAGES: gl.constexpr = TILE.stages
    STEP: gl.constexpr = SHAPE.encoding.step
    SCALE_WORDS: gl.constexpr = SHAPE.encoding.scale_words
    SPLIT_TURNS: gl.constexpr = (SHAPE.split_steps + SLABS - 1) // SLABS
    TURNS: gl.constexpr = TILE.in_turn * SPLIT_TURNS
    x_ring = gl.allocate_shared_memory(
        x.dtype.element_ty, [STAGES, TOKENS, SLABS * STEP], gl.NVMMASharedLayout(128, 16, rank=2)
    )
    rings = (
        gl.allocate_shared_memory(gl.int32, [STAGES, SLABS * ROWS, WORDS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(
            gl.int32, [STAGES, SLABS * ROWS * max(SCALE_WORDS, 1)], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
    )
    step = gl.program_id(1) * SHAPE.split_steps
    line = (expert * SHAPE.steps + step) * SHAPE.rows
    weights = (codes + (line + row) * WORDS, scales + line * SCALE_WORDS + row, SHAPE.steps - step, SHAPE.rows - row)
    if AWAITS:
        for stage in range(min(STAGES, TURNS)):
            _request_weights(rings, stage, weights, stage, SHAPE, TILE)
        await_inputs(True)
    inputs = _locate_inputs(x, order, first, end, step, SHAPE, TILE)
    for stage in range(STAGES):
        if stage < TURNS:
            if not AWAITS:
                _request_weights(rings, stage, weights, stage, SHAPE, TILE)
            _request_inputs(x_ring.index(stage), inputs, stage, SHAPE, TILE)
        async_copy.commit_group()

    total = gl.full([ROWS, TOKENS], 0, gl.float32, product_layout(TILE))
    stage, turn = 0, STAGES
    for _ in range(TILE.in_turn):
        part = gl.zeros_like(total)
        for _turn in range(SPLIT_TURNS):
            async_copy.wait_group(STAGES - 1)
            gl.thread_barrier()
            pending = hopper.warpgroup_mma_init(part)
            for slab in gl.static_range(SLABS):
                right = x_ring.index(stage).slice(slab * STEP, STEP, 1).permute((1, 0))
                pending = hopper.warpgroup_mma(_widen(rings, stage, slab, SHAPE, TILE), right, pending, is_async=True)
                if slab > 0 and slab < SLABS - 1:  # frees the registers of the slab before
                    pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
            part = hopper.warpgroup_mma_wait(0, (pending,))
            gl.thread_barrier()
            if TURNS > STAGES and turn < TURNS:  # Triton 3.6 fails on a copy that it finds dead by itself
                _request_weights(rings, stage, weights, turn, SHAPE, TILE)
                _request_inputs(x_ring.index(stage), inputs, turn, SHAPE, TILE)
            async_copy.commit_group()
            stage, turn = gl.where(stage == STAGES - 1, 0, stage + 1), turn + 1
        total = part if TILE.in_turn == 1 else total + part
    return total


@gluon.jit
def _request_weights(
    rings: gl.tuple, stage: gl.tensor, weights: gl.tuple, turn: gl.tensor, SHAPE: gl.constexpr, TILE: gl.constexpr
) -> None:
    codes, scales, steps_left, rows_left = weights
    SCALE_WORDS: gl.constexpr = SHAPE.encoding.scale_words
    LAYOUT: gl.constexpr = row_layout(rings[0].shape[1], WORDS, 4, TILE.warps)
    step = turn * TILE.slabs
    places = gl.arange(0, rings[0].shape[1], gl.SliceLayout(1, LAYOUT))[:, None]
    offsets = _offsets(places, 1, steps_left - step, rows_left, SHAPE, TILE) * WORDS
    offsets += gl.arange(0, WORDS, gl.SliceLayout(0, LAYOUT))[None, :]
    async_copy.async_copy_global_to_shared(rings[0].index(stage), codes + step * (SHAPE.rows * WORDS) + offsets)
    if SCALE_WORDS:
        EACH: gl.constexpr = 4 if SHAPE.rows % TILE.rows == 0 and rings[1].shape[1] >= 128 * TILE.warps else 1
        words = gl.arange(0, rings[1].shape[1], gl.BlockedLayout([EACH], [32], [TILE.warps], [0]))
        scales += step * (SHAPE.rows * SCALE_WORDS) + _offsets(
            words, SCALE_WORDS, steps_left - step, rows_left, SHAPE, TILE
        )
        async_copy.async_copy_global_to_shared(rings[1].index(stage), scales)


@gluon.jit
def _offsets(
    places: gl.tensor,
    LINES: gl.constexpr,
    steps_left: gl.tensor,
    rows_left: gl.tensor,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """From places in a stage's [slabs, LINES, folded, rows] to the matrix's [steps, LINES, rows].

    Past the matrix's end its last weights are repeated. They meet zeros, or their products are dropped.
    """
    splits, rows = places // TILE.rows % TILE.folded, places % TILE.rows
    lines = places // (TILE.folded * TILE.rows) + splits * (SHAPE.split_steps * LINES)
    if SHAPE.rows % TILE.rows:
        rows = gl.minimum(rows, rows_left - 1)
    if not _has_whole_stages(SHAPE, TILE):
        lines = gl.minimum(lines, steps_left * LINES - 1)
    return lines * SHAPE.rows + rows


@gluon.jit
def _locate_inputs(
    x: gl.tensor,
    order: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    step: gl.tensor,
    SHAPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Where the first stage's inputs lie, their columns, and how many columns each of their rows has in all."""
    STEP: gl.constexpr = SHAPE.encoding.step
    LAYOUT: gl.constexpr = row_layout(TILE.folded * TILE.tokens, TILE.slabs * STEP, VECTOR, TILE.warps)
    rows = gl.arange(0, TILE.folded * TILE.tokens, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, TILE.slabs * STEP, gl.SliceLayout(0, LAYOUT))[None, :]
    places, starts = first + rows % TILE.tokens, (step + rows // TILE.tokens * SHAPE.split_steps) * STEP
    pairs = places if order is None else gl.load(order + places, places < end, 0)
    widths = gl.where(places < end, gl.minimum(SHAPE.depth - starts, TILE.in_turn * SHAPE.split_steps * STEP), 0)
    return x + (pairs // SHAPE.visits).to(gl.int64) * SHAPE.depth + starts + columns, columns, widths


@gluon.jit
def _request_inputs(
    target: gl.shared_memory_descriptor, inputs: gl.tuple, turn: gl.tensor, SHAPE: gl.constexpr, TILE: gl.constexpr
) -> None:
    x, columns, widths = inputs
    start = turn * target.shape[1]
    inside = widths > 0 if _has_whole_stages(SHAPE, TILE) else columns + start < widths
    async_copy.async_copy_global_to_shared(target, x + start, inside)


@gluon.jit
def _widen(rings: gl.tuple, stage: gl.tensor, SLAB: gl.constexpr, SHAPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = TILE.folded * TILE.rows
    ENCODING: gl.constexpr = SHAPE.encoding
    SCALE_WORDS: gl.constexpr = ENCODING.scale_words
    words = thread_words(rings[0].index(stage).slice(SLAB * ROWS, ROWS).load(_word_layout(ROWS, TILE.warps)))
    scales: gl.tuple = ()
    for word in gl.static_range(SCALE_WORDS):
        stored = rings[1].index(stage).slice((SLAB * SCALE_WORDS + word) * ROWS, ROWS)
        scales += (stored.load(gl.SliceLayout(1, words[0].type.layout)),)
    weights = widen(words, scales, ENCODING, gl.bfloat16)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, product_layout(TILE), 2), assert_trivial=True)
