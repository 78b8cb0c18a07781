"""x @ W.T in Gluon, for Hopper GPUs and operands that are both 16-bit or both E4M3.

One program runs on each multiprocessor and takes tile after tile. One warp keeps a ring of stages filled, and the
others multiply. Weights are the left operand, so a tile can be as few as 8 tokens. The warp fills the whole ring with
weights before it waits for the kernels ahead, which keeps memory busy while those run.

Every tiling adds an output's products in the same order.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from baton.kernels import hardware
from baton.kernels.dependent_launch import await_inputs, prefetch
from baton.kernels.gemm.hopper_scaled_tiles import sum_scaled_tiles
from baton.kernels.gemm.hopper_tiling import MOST_TOKENS, ROW_BYTES, Tiling, tiling, tilings_near
from baton.kernels.gemm.paired_rows import RUN, gated_silu_of_pairs
from baton.kernels.gemm.spare_rows import with_spare_rows
from baton.kernels.sizes import cdiv, next_power_of_2

_ALIGNMENT = 16  # bytes, of what the copy engine reads
_SCALED_TOKENS = 128  # of a tile whose sum is scaled as it goes, which takes twice the registers
_STORED_TOKENS = gl.constexpr(64)  # a tile is transposed through shared memory this many tokens at a time
_BAND = gl.constexpr(8)  # token tiles

_warm = set[tuple[object, ...]]()


class _Shape(NamedTuple):
    """The matrix is a stack of pieces: its groups, or its tiles if those have fewer rows than a product takes."""

    groups: int
    pieces: int
    width: int  # a piece's rows
    steps: int  # stages to a tile
    gated: bool
    tokens: int
    channels: int
    slabs: int
    stages: int
    depth_slabs: int
    scale_rows: int


def takes(weights: Tensor) -> bool:
    return weights.shape[1] * weights.itemsize % ROW_BYTES == 0 and _is_aligned(weights)


def _is_aligned(tensor: Tensor) -> bool:
    offsets = tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])
    return not any(offset % _ALIGNMENT for offset in offsets)


def _in_slabs(matrices: Tensor, rows: int, slabs: int) -> TensorDescriptor:
    """[pieces, rows, K], read as [slab, piece, row, column]. The copy engine writes zeros for what lies outside."""
    columns = ROW_BYTES // matrices.itemsize
    shape = [matrices.shape[2] // columns, *matrices.shape[:2], columns]
    layout = gl.NVMMASharedLayout(ROW_BYTES, 8 * matrices.itemsize, rank=4)
    return TensorDescriptor(matrices, shape, [columns, *matrices.stride()], [slabs, 1, rows, columns], layout)


def multiply(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    *,
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    bias: Tensor | None = None,
    scale_rows: int = 0,
    gated: bool = False,
) -> None:
    """x is [T, groups, K]. `scales` are float32: [T, groups] for x, and one for each row of the weights.

    With `scale_rows`, the weights have a scale for each tile of so many rows and 128 columns.
    """
    x = x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)
    (tokens, groups, depth), room = x.shape, hardware.multiprocessors(x.device)
    sizes = groups, len(weights) // groups, depth * x.itemsize, RUN.value * (1 + gated), out.itemsize, room
    limit = _SCALED_TOKENS if scale_rows else MOST_TOKENS
    tiles = {tiling(tokens, *sizes, limit)}
    # A worker warms up only the powers of two. So the first product of its kind also runs in the tilings of the sizes
    # between those, which write the same bits.
    kind = next_power_of_2(tokens), sizes, x.dtype, out.dtype, bias is None, scale_rows
    if kind not in _warm and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        _warm.add(kind)
        tiles = tilings_near(tokens, *sizes, limit)
    for tile in tiles:
        _launch(x, weights, out, scales, bias, scale_rows, gated, tile)


def _launch(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    scales: tuple[Tensor, Tensor] | tuple[None, None],
    bias: Tensor | None,
    scale_rows: int,
    gated: bool,
    tile: Tiling,
) -> None:
    (tokens, groups, depth), room = x.shape, hardware.multiprocessors(x.device)
    width = tile.rows if tile.rows < tile.channels else len(weights) // groups
    pieces, steps = len(weights) // width, cdiv(depth * x.itemsize, tile.slabs * ROW_BYTES)
    first, *rest = (_in_slabs(with_spare_rows(x).transpose(0, 1), run, tile.slabs) for run in tile.runs)
    tiles = cdiv(tokens, tile.tokens) * cdiv(width, tile.channels) * pieces
    warps = 8 if tile.channels == 128 and tile.tokens > 64 else 4
    shape = _Shape(
        groups, pieces, width, steps, gated, tile.tokens, tile.channels, tile.slabs, tile.stages,
        depth * x.itemsize // ROW_BYTES, scale_rows,
    )  # fmt: skip
    _product_kernel[(cdiv(tiles, cdiv(tiles, room)),)](
        first, rest[0] if rest else None,
        _in_slabs(weights.view(pieces, width, depth), next_power_of_2(tile.rows), tile.slabs), *scales, bias, out,
        tokens, shape, num_warps=warps, maxnreg=168 if warps == 8 or (scale_rows and tile.tokens > 32) else 96,
        launch_pdl=True, enable_fp_fusion=False,
    )  # fmt: skip


@gluon.jit
def _allocate_ring(source: tma.tensor_descriptor, SPARE: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, source.dtype.primitive_bitwidth, rank=2)
    SLABS: gl.constexpr = SHAPE.stages * SHAPE.slabs + SPARE
    return gl.allocate_shared_memory(source.dtype, [SLABS, source.block_shape[2], source.block_shape[3]], LAYOUT)


@gluon.jit(do_not_specialize=["token_count"])
def _product_kernel(
    x: tma.tensor_descriptor,
    more_x: tma.tensor_descriptor,
    weights: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    token_count: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """`more_x` reads a tile's second run of tokens."""
    # A product over a slab with too few rows reads on into the next ones, and those results are dropped.
    weight_ring = _allocate_ring(weights, SHAPE.channels // weights.block_shape[2] - 1, SHAPE)
    runs: gl.tuple = (x,)
    x_rings: gl.tuple = (_allocate_ring(x, 0, SHAPE),)
    if more_x is not None:
        runs += (more_x,)
        x_rings += (_allocate_ring(more_x, 0, SHAPE),)
    filled = gl.allocate_shared_memory(gl.int64, [SHAPE.stages, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [SHAPE.stages, 1], mbarrier.MBarrierLayout())
    STAGES: gl.constexpr = SHAPE.stages
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(drained.index(stage), count=1)
    hopper.fence_async_shared()
    ring = (x_rings, weight_ring, filled, drained)
    gl.warp_specialize(
        [
            (_multiply, (ring, x_scales, weight_scales, bias, out, token_count, SHAPE)),
            (_fetch, (ring, runs, weights, token_count, SHAPE)),
        ],
        [1],
        [40],
    )


@gluon.jit
def _tile_count(token_count: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    return gl.cdiv(token_count, SHAPE.tokens) * ((SHAPE.width + SHAPE.channels - 1) // SHAPE.channels * SHAPE.pieces)


@gluon.jit
def _place(tile: gl.tensor, token_count: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A tile's first token, its group, its piece, and its first row in that.

    Tiles are numbered within bands of tokens, so that programs running together share both operands in L2.
    """
    ACROSS: gl.constexpr = (SHAPE.width + SHAPE.channels - 1) // SHAPE.channels
    BAND_TILES: gl.constexpr = _BAND * ACROSS * SHAPE.pieces
    first, within = tile // BAND_TILES * _BAND, tile % BAND_TILES
    height = gl.minimum(gl.cdiv(token_count, SHAPE.tokens) - first, _BAND)
    token, column = (first + within % height) * SHAPE.tokens, within // height
    piece = column // ACROSS
    return token, piece // (SHAPE.pieces // SHAPE.groups), piece, column % ACROSS * SHAPE.channels


@gluon.jit
def _request(
    source: tma.tensor_descriptor,
    ring: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor,
    stage: gl.tensor,
    step: gl.tensor,
    piece: gl.tensor,
    row: gl.tensor,
) -> None:
    SLABS: gl.constexpr = source.block_shape[0]
    target = ring.index(stage * SLABS)._reinterpret(source.dtype, source.block_shape, source.layout)
    tma.async_copy_global_to_shared(source, [step * SLABS, piece, row, 0], filled.index(stage), target)


@gluon.jit
def _fetch(
    ring: gl.tuple, runs: gl.tuple, weights: tma.tensor_descriptor, token_count: gl.tensor, SHAPE: gl.constexpr
) -> None:
    x_rings, weight_ring, filled, drained = ring
    BYTES: gl.constexpr = weights.block_type.nbytes + SHAPE.tokens * SHAPE.slabs * 128
    tiles = _tile_count(token_count, SHAPE)
    turn = 0
    for tile in range(gl.program_id(0), gl.minimum(tiles, SHAPE.stages * gl.num_programs(0)), gl.num_programs(0)):
        _, _, piece, row = _place(tile, token_count, SHAPE)
        for step in range(gl.minimum(SHAPE.stages - turn, SHAPE.steps)):
            mbarrier.expect(filled.index(turn + step), BYTES)
            _request(weights, weight_ring, filled, turn + step, step, piece, row)
        turn += SHAPE.steps
    token, group, piece, row = _place(gl.program_id(0), token_count, SHAPE)
    await_inputs(True)
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        for step in range(SHAPE.steps):
            stage = turn % SHAPE.stages
            if turn >= SHAPE.stages:
                mbarrier.wait(drained.index(stage), (turn // SHAPE.stages & 1) ^ 1)
                mbarrier.expect(filled.index(stage), BYTES)
                _request(weights, weight_ring, filled, stage, step, piece, row)
            for run in gl.static_range(len(runs)):
                _request(runs[run], x_rings[run], filled, stage, step, group, token + run * x_rings[0].shape[1])
            turn += 1
        token, group, piece, row = _place(gl.minimum(tile + gl.num_programs(0), tiles - 1), token_count, SHAPE)


@gluon.jit
def _zeros(ring: gl.shared_memory_descriptor, CHANNELS: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    TOKENS: gl.constexpr = ring.shape[1]
    DEPTH: gl.constexpr = 256 // ring.dtype.primitive_bitwidth
    return gl.full(
        [CHANNELS, TOKENS], 0, gl.float32, gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, DEPTH])
    )


@gluon.jit
def _multiply(
    ring: gl.tuple,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    token_count: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    x_rings = ring[0]
    RUNS: gl.constexpr = len(x_rings)
    CHANNELS: gl.constexpr = SHAPE.channels
    if SHAPE.scale_rows:  # they are read inside the sum, which should never wait for memory
        SCALES: gl.constexpr = (
            (SHAPE.pieces * SHAPE.width + SHAPE.scale_rows - 1) // SHAPE.scale_rows * SHAPE.depth_slabs
        )
        prefetch(weight_scales, (gl.program_id(0) == 0).to(gl.int32) * (SCALES >= 4), 0, SCALES // 4 * 16)
    await_inputs(True)
    turn = 0
    for tile in range(gl.program_id(0), _tile_count(token_count, SHAPE), gl.num_programs(0)):
        token, _, piece, row = _place(tile, token_count, SHAPE)
        totals: gl.tuple = ()
        terms: gl.tuple = ()
        for run in gl.static_range(RUNS):
            totals += (_zeros(x_rings[run], CHANNELS),)
            # Loaded ahead if there are registers to spare, since then the tile is over in a moment.
            if SHAPE.tokens <= _STORED_TOKENS:
                terms += (_load_terms(totals[0], x_scales, weight_scales, bias, tile, 0, token_count, SHAPE),)
        if SHAPE.scale_rows:
            bands = _rows(totals[0], piece, row, SHAPE) // SHAPE.scale_rows
            totals = (sum_scaled_tiles(ring, totals[0], weight_scales + bands * SHAPE.depth_slabs, turn, SHAPE),)
        else:
            totals = _sum_products(ring, totals, turn, SHAPE)
        turn += SHAPE.steps

        for run in gl.static_range(RUNS):
            total, skipped = totals[run], run * x_rings[0].shape[1]
            if SHAPE.tokens > _STORED_TOKENS:
                terms += (_load_terms(total, x_scales, weight_scales, bias, tile, skipped, token_count, SHAPE),)
            if x_scales is not None:
                total *= terms[run][0][None, :]
                if not SHAPE.scale_rows:
                    total *= terms[run][1][:, None]
            if bias is not None:
                total += terms[run][-1].to(gl.float32)[:, None]
            if SHAPE.gated:
                total = gated_silu_of_pairs(total)
            channel = row // 2 if SHAPE.gated else row
            _store(out, total.to(out.dtype.element_ty), token + skipped, token_count, piece, channel, SHAPE)


@gluon.jit
def _sum_products(ring: gl.tuple, totals: gl.tuple, turn: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    x_rings, weight_ring, filled, drained = ring
    # Stages whose products still run when the next starts. Where a stage has several slabs, memory is the limit.
    LAG: gl.constexpr = 1 if SHAPE.slabs == 1 else 0
    for step in range(SHAPE.steps):
        stage = turn % SHAPE.stages
        mbarrier.wait(filled.index(stage), turn // SHAPE.stages & 1)
        totals = _await_products(_start_products(weight_ring, x_rings, stage, totals, SHAPE), LAG * len(totals))
        gl.thread_barrier()
        mbarrier.arrive(drained.index((turn + SHAPE.stages - LAG) % SHAPE.stages), pred=step >= LAG)
        turn += 1
    if LAG:
        totals = _await_products(totals, 0)
        gl.thread_barrier()
        mbarrier.arrive(drained.index((turn - 1) % SHAPE.stages))
    return totals


@gluon.jit
def _start_products(
    weight_ring: gl.shared_memory_descriptor, x_rings: gl.tuple, stage: gl.tensor, totals: gl.tuple, SHAPE: gl.constexpr
) -> gl.tuple:
    SLABS: gl.constexpr = SHAPE.slabs
    pending: gl.tuple = ()
    for run in gl.static_range(len(totals)):
        total = hopper.warpgroup_mma_init(totals[run])
        for slab in gl.static_range(SLABS):
            left, right = weight_ring.index(stage * SLABS + slab), x_rings[run].index(stage * SLABS + slab)
            left = left._reinterpret(left.dtype, [SHAPE.channels, left.shape[1]], left.layout)
            total = hopper.warpgroup_mma(left, right.permute((1, 0)), total, is_async=True)
        pending += (total,)
    return pending


@gluon.jit
def _await_products(totals: gl.tuple, OUTSTANDING: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(OUTSTANDING, totals)
    return done if len(totals) > 1 else (done,)


@gluon.jit
def _rows(total: gl.tensor, piece: gl.tensor, row: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """The matrix's row for each of a tile's."""
    rows = row + gl.arange(0, SHAPE.channels, gl.SliceLayout(1, total.type.layout))
    return piece * SHAPE.width + gl.minimum(rows, SHAPE.width - 1)


@gluon.jit
def _load_terms(
    total: gl.tensor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    tile: gl.tensor,
    skipped: gl.tensor,
    token_count: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """What a run of a tile's products has of these: its tokens' scales, its rows' scales, and its bias."""
    LAYOUT: gl.constexpr = total.type.layout
    token, group, piece, row = _place(tile, token_count, SHAPE)
    rows = _rows(total, piece, row, SHAPE)
    terms: gl.tuple = ()
    if x_scales is not None:
        tokens = gl.minimum(token + skipped + gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT)), token_count - 1)
        terms += (gl.load(x_scales + tokens * SHAPE.groups + group),)
        if not SHAPE.scale_rows:
            terms += (gl.load(weight_scales + rows),)
    if bias is not None:
        terms += (gl.load(bias + rows),)
    return terms


@gluon.jit
def _store(
    out: gl.tensor,
    values: gl.tensor,
    token: gl.tensor,
    token_count: gl.tensor,
    piece: gl.tensor,
    channel: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """`values` is [channels, tokens]."""
    CHANNELS: gl.constexpr = values.shape[0]
    TOKENS: gl.constexpr = values.shape[1]
    OUTPUTS: gl.constexpr = SHAPE.width // 2 if SHAPE.gated else SHAPE.width
    if TOKENS > _STORED_TOKENS:
        first, second = values.reshape(CHANNELS, 2, TOKENS // 2).permute(0, 2, 1).split()
        _store(out, first, token, token_count, piece, channel, SHAPE)
        _store(out, second, token + TOKENS // 2, token_count, piece, channel, SHAPE)
    else:
        EACH: gl.constexpr = 4 if values.dtype == gl.float32 or CHANNELS * TOKENS < 1024 else 8
        WARPS: gl.constexpr = gl.num_warps()
        ROWS: gl.constexpr = gl.BlockedLayout([1, EACH], [32 * EACH // CHANNELS, CHANNELS // EACH], [WARPS, 1], [1, 0])
        tokens = token + gl.arange(0, TOKENS, gl.SliceLayout(1, ROWS))[:, None]
        channels = gl.multiple_of(channel, CHANNELS) + gl.arange(0, CHANNELS, gl.SliceLayout(0, ROWS))[None, :]
        out += (tokens.to(gl.int64) * SHAPE.pieces + piece) * OUTPUTS + channels
        gl.store(out, gl.convert_layout(values.permute(1, 0), ROWS), (tokens < token_count) & (channels < OUTPUTS))
