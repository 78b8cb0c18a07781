"""The products of `plain_moe` in Gluon, for Hopper GPUs and 16-bit operands.

A program takes task after task: a tile of pairs, and a run of its expert's rows. One warp group keeps a ring of stages
filled. Each of the others, a *side*, multiplies 64 of the tile's pairs, and rests if the tile ends before them.

Every tiling adds an output's products in the same order.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from baton.kernels import hardware
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.moe.plain.operands import Experts, Routes
from baton.kernels.moe.swiglu import Swiglu, swiglu
from baton.kernels.sizes import cdiv

# A stage is made of slabs. A slab has this many columns of the pairs' inputs, and then of the weights.
_COLUMNS = gl.constexpr(64)
_SIDE_PAIRS = gl.constexpr(64)
_RING_ROWS = gl.constexpr(16)  # the ring is indexed in pieces of this many


class Tiling(NamedTuple):
    pairs: int
    rows: int  # of a weight; the first product takes half from the gate
    slabs: int  # to a stage
    stages: int
    programs: int = 1  # on each multiprocessor


class _Shape(NamedTuple):
    gated: bool
    limit: float
    slope: float
    up_offset: float
    width: int  # of the output
    depth: int
    visits: int
    channels: int  # of the output, for a task
    runs: int  # tasks to a tile
    steps: int  # stages to a task
    pairs: int
    rows: int
    slabs: int
    stages: int


def takes(experts: Experts) -> bool:
    stack = experts.down
    whole = all(size % _COLUMNS.value == 0 for size in stack.shape[1:])
    return stack.itemsize == 2 and whole and hardware.runs_gluon(stack.device)


def default_tiling(load: float) -> Tiling:
    """`load` is the mean number of an expert's pairs."""
    if load <= 8:
        return Tiling(16, 64, 2, 5, programs=2) if load <= 1 else Tiling(16, 128, 2, 3, programs=2)
    return Tiling(64, 128, 2, 4) if load <= 40 else Tiling(128, 256, 1, 4)


def _in_thread_order(stack: Tensor, rows: int) -> TensorDescriptor:
    """Reads each 32 rows in an order that gives a thread 8 adjacent outputs, which it can store as one vector."""
    depth, layout = stack.shape[2], gl.NVMMASharedLayout(128, 16, rank=5)
    shape, strides = [stack.numel() // (32 * depth), 4, 4, 2, depth], [32 * depth, 2 * depth, 8 * depth, depth, 1]
    return TensorDescriptor(stack, shape, strides, [rows // 32, 4, 4, 2, _COLUMNS.value], layout)


def multiply(
    x: Tensor, stack: Tensor, bias: Tensor | None, out: Tensor, routes: Routes, gate: Swiglu | None, tiling: Tiling
) -> None:
    """With a `gate`, the first product. The second must be the launch after it."""
    width, depth, channels = out.shape[1], x.shape[1], tiling.rows // 2 if gate else tiling.rows
    slabs = tiling.slabs if depth % (tiling.slabs * _COLUMNS.value) == 0 else 1
    shape = _Shape(
        bool(gate), *(gate or Swiglu()), width, depth, routes.weights.shape[1], channels, cdiv(width, channels),
        depth // (slabs * _COLUMNS.value), tiling.pairs, tiling.rows, slabs, tiling.stages * tiling.slabs // slabs,
    )  # fmt: skip
    _product_kernel[(min(len(routes.tiles) * shape.runs, tiling.programs * hardware.multiprocessors(x.device)),)](
        x, _in_thread_order(stack, channels), bias, out, *routes, shape,
        maxnreg=168 if tiling.rows == 256 else 96, launch_pdl=True, enable_fp_fusion=False,
    )  # fmt: skip


@gluon.jit
def _product_kernel(
    x: gl.tensor,
    weights: tma.tensor_descriptor,
    bias: gl.tensor,
    out: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    pair_weights: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = SHAPE.stages
    SIDES: gl.constexpr = 1 if SHAPE.pairs <= _SIDE_PAIRS else 2
    PIECES: gl.constexpr = STAGES * SHAPE.slabs * (SHAPE.pairs + SHAPE.rows) // _RING_ROWS
    slabs = gl.allocate_shared_memory(weights.dtype, [PIECES, _RING_ROWS, _COLUMNS], gl.NVMMASharedLayout(128, 16))
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1 + 128)  # the copy engine, and each thread that gathers
        mbarrier.init(drained.index(stage), count=SIDES)
    hopper.fence_async_shared()
    # The first product releases the second only once the tiles are written, so the second can fetch weights at once.
    if SHAPE.gated:
        await_inputs(True)
    tile_count = gl.to_tensor(SHAPE.visits) if order is None else gl.load(tiles + 3, cache_modifier=".cg")
    ring, work = (slabs, filled, drained), (tiles, tile_count * SHAPE.runs)
    if SIDES == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, work, order, pair_weights, bias, out, 0, SHAPE)),
                (_fetch, (ring, work, order, x, weights, SHAPE)),
            ],
            [4],
            [56],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, work, order, pair_weights, bias, out, 0, SHAPE)),
                (_multiply, (ring, work, order, pair_weights, bias, out, _SIDE_PAIRS, SHAPE)),
                (_fetch, (ring, work, order, x, weights, SHAPE)),
            ],
            [4, 4],
            [224, 56],
        )


@gluon.jit
def _load_tile(work: gl.tuple, order: gl.tensor, task: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """A task's expert, first place and end."""
    tiles, tile, exists = work[0], task // SHAPE.runs, task < work[1]
    if order is None:
        fields: gl.tuple = (gl.load(tiles + tile, exists, 0, cache_modifier=".cg"), tile, tile + 1)
    else:
        fields = ()
        for field in gl.static_range(3):
            fields += (gl.load(tiles + 4 * tile + field, exists, 0, cache_modifier=".cg"),)
    return fields


@gluon.jit
def _rows_of_slab(
    ring: gl.tuple, slab: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr, SHAPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    start = ring[0].index(slab * ((SHAPE.pairs + SHAPE.rows) // _RING_ROWS) + FIRST // _RING_ROWS)
    return start._reinterpret(start.dtype, [COUNT, _COLUMNS], start.layout)


@gluon.jit
def _request_weights(
    ring: gl.tuple,
    weights: tma.tensor_descriptor,
    expert: gl.tensor,
    task: gl.tensor,
    step: gl.tensor,
    stage: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    HALVES: gl.constexpr = 2 if SHAPE.gated else 1
    SLABS: gl.constexpr = SHAPE.slabs
    filled = ring[1].index(stage)
    mbarrier.expect(filled, HALVES * SLABS * weights.block_type.nbytes)
    for half in gl.static_range(HALVES):
        row = (expert * HALVES + half) * SHAPE.width + task % SHAPE.runs * SHAPE.channels
        for slab in gl.static_range(SLABS):
            rows = _rows_of_slab(ring, stage * SLABS + slab, SHAPE.pairs + half * SHAPE.channels, SHAPE.channels, SHAPE)
            target = rows._reinterpret(weights.dtype, weights.block_shape, weights.layout)
            place = [row // 32, 0, 0, 0, (step * SLABS + slab) * _COLUMNS]
            tma.async_copy_global_to_shared(weights, place, filled, target)


@gluon.jit
def _fetch(
    ring: gl.tuple, work: gl.tuple, order: gl.tensor, x: gl.tensor, weights: tma.tensor_descriptor, SHAPE: gl.constexpr
) -> None:
    _, filled, drained = ring
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    SLABS: gl.constexpr = SHAPE.slabs
    EARLY: gl.constexpr = min(SHAPE.stages, SHAPE.steps)
    following = _load_tile(work, order, gl.program_id(0), SHAPE)
    if gl.program_id(0) < work[1]:
        for step in range(EARLY):
            _request_weights(ring, weights, following[0], gl.program_id(0), step, step, SHAPE)
    if not SHAPE.gated:
        await_inputs(True)
    turn = 0
    for task in range(gl.program_id(0), work[1], gl.num_programs(0)):
        expert, first, end = following
        following = _load_tile(work, order, task + gl.num_programs(0), SHAPE)
        sources = first + gl.arange(0, SHAPE.pairs, gl.SliceLayout(1, LAYOUT))
        present = sources < end
        if SHAPE.gated:
            sources = (sources if order is None else gl.load(order + sources, present, 0)) // SHAPE.visits
        rows = (
            x + sources.to(gl.int64)[:, None] * SHAPE.depth + gl.arange(0, _COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        )
        for step in range(SHAPE.steps):
            stage = turn % SHAPE.stages
            if turn >= EARLY:
                mbarrier.wait(drained.index(stage), (turn // SHAPE.stages & 1) ^ 1)
                _request_weights(ring, weights, expert, task, step, stage, SHAPE)
            for slab in gl.static_range(SLABS):
                target = _rows_of_slab(ring, stage * SLABS + slab, 0, SHAPE.pairs, SHAPE)
                async_copy.async_copy_global_to_shared(
                    target, rows + (step * SLABS + slab) * _COLUMNS, present[:, None]
                )
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            turn += 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.constexpr_function
def _in_vectors(columns: int, vector: int) -> gl.DistributedLinearLayout:
    """A side's results: a product's layout, but with `vector` adjacent columns for a thread where that has 2."""
    bits, own = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)], vector.bit_length() - 1
    registers, lanes = [*bits[:own], [8, 0], *bits[own + 2 :]], [*bits[own : own + 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [_SIDE_PAIRS.value, columns])


@gluon.jit
def _multiply(
    ring: gl.tuple,
    work: gl.tuple,
    order: gl.tensor,
    pair_weights: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    SKIPPED: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """The side that takes each tile's pairs from SKIPPED on. It stores a task's results during the next one."""
    _, filled, drained = ring
    # Stages whose products still run when the next starts. With one side, memory is the limit.
    LAG: gl.constexpr = 1 if SHAPE.pairs > _SIDE_PAIRS else 0
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.rows, 16])
    RESULT: gl.constexpr = _in_vectors(SHAPE.channels, 8)
    WORDS: gl.constexpr = _in_vectors(SHAPE.channels // 2, 4)
    held = (
        gl.full([_SIDE_PAIRS, SHAPE.channels // 2], 0, gl.int32, WORDS),
        gl.full([_SIDE_PAIRS], -1, gl.int32, gl.SliceLayout(1, WORDS)),
        gl.to_tensor(0),
    )
    turn = 0
    following = _load_tile(work, order, gl.program_id(0), SHAPE)
    for task in range(gl.program_id(0), work[1], gl.num_programs(0)):
        expert, first, end = following
        if first + SKIPPED < end:
            places = first + SKIPPED + gl.arange(0, _SIDE_PAIRS, gl.SliceLayout(1, RESULT))
            present = places < gl.minimum(end, first + SHAPE.pairs)
            pairs = places if order is None else gl.load(order + places, present, 0, cache_modifier=".cg")
            total = gl.full([_SIDE_PAIRS, SHAPE.rows], 0, gl.float32, PRODUCT)
            for step in range(SHAPE.steps):
                stage = (turn + step) % SHAPE.stages
                mbarrier.wait(filled.index(stage), (turn + step) // SHAPE.stages & 1)
                total = hopper.warpgroup_mma_wait(LAG, (_start_products(ring, stage, total, SKIPPED, SHAPE),))
                gl.thread_barrier()
                mbarrier.arrive(drained.index((stage + SHAPE.stages - LAG) % SHAPE.stages), pred=step >= LAG)
                _store(out, held, step, SHAPE.steps, SHAPE)
            # These loads wait for memory while the last products run.
            shares = gl.load(pair_weights + pairs, present, 0)
            following = _load_tile(work, order, task + gl.num_programs(0), SHAPE)
            if LAG:
                total = hopper.warpgroup_mma_wait(0, (total,))
                gl.thread_barrier()
                mbarrier.arrive(drained.index((turn + SHAPE.steps - 1) % SHAPE.stages))
            channel = task % SHAPE.runs * SHAPE.channels
            words = _pack(_finish(total, shares, bias, expert, channel, SHAPE), out.dtype.element_ty, WORDS)
            targets = gl.where(present, places if SHAPE.gated else pairs, -1)
            held = (words, gl.convert_layout(targets, gl.SliceLayout(1, WORDS), assert_trivial=True), channel // 2)
        else:
            following = _load_tile(work, order, task + gl.num_programs(0), SHAPE)
            for step in range(SHAPE.steps):
                mbarrier.wait(filled.index((turn + step) % SHAPE.stages), (turn + step) // SHAPE.stages & 1)
                gl.thread_barrier()
                mbarrier.arrive(drained.index((turn + step) % SHAPE.stages))
        turn += SHAPE.steps
    _store(out, held, 0, 1, SHAPE)


@gluon.jit
def _start_products(
    ring: gl.tuple, stage: gl.tensor, total: gl.tensor, SKIPPED: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """A tile of fewer than 64 pairs reads on into the weights, and those results are dropped."""
    SLABS: gl.constexpr = SHAPE.slabs
    pending = hopper.warpgroup_mma_init(total)
    for slab in gl.static_range(SLABS):
        left = _rows_of_slab(ring, stage * SLABS + slab, SKIPPED, _SIDE_PAIRS, SHAPE)
        right = _rows_of_slab(ring, stage * SLABS + slab, SHAPE.pairs, SHAPE.rows, SHAPE)
        pending = hopper.warpgroup_mma(left, right.permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def _finish(
    total: gl.tensor, shares: gl.tensor, bias: gl.tensor, expert: gl.tensor, channel: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """[pairs, channels from `channel` on], given the products in the order of `_in_thread_order`."""
    LAYOUT: gl.constexpr = shares.type.layout.parent
    total = total.reshape(_SIDE_PAIRS, SHAPE.rows // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(total.shape)
    if SHAPE.gated:
        total, up = total.reshape(_SIDE_PAIRS, 2, SHAPE.channels).permute(0, 2, 1).split()
        up = gl.convert_layout(up, LAYOUT, assert_trivial=True)
    total = gl.convert_layout(total, LAYOUT, assert_trivial=True)
    if bias is not None:
        channels = channel + gl.arange(0, SHAPE.channels, gl.SliceLayout(0, LAYOUT))
        bias += expert * ((2 if SHAPE.gated else 1) * SHAPE.width) + channels
        offsets = gl.load(bias, channels < SHAPE.width, 0)[None, :]
        if SHAPE.gated:
            total, up = total + offsets, up + gl.load(bias + SHAPE.width, channels < SHAPE.width, 0)[None, :]
        else:
            total += shares[:, None] * offsets
    if SHAPE.gated:
        total = swiglu(total, up, SHAPE.limit, SHAPE.slope, SHAPE.up_offset) * shares[:, None]
    return total


@gluon.jit
def _pack(values: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Rounds each two channels into a word. Left to the compiler, each would hold a register through the next task."""
    PTX: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    halves = values.reshape(_SIDE_PAIRS, values.shape[1] // 2, 2).split()
    words = gl.inline_asm_elementwise(PTX, "=r,r,r", halves, gl.int32, True, 1)
    return gl.convert_layout(words, LAYOUT, assert_trivial=True)


@gluon.jit
def _store(out: gl.tensor, held: gl.tuple, part: gl.tensor, PARTS: gl.constexpr, SHAPE: gl.constexpr) -> None:
    """One of PARTS shares of what is `held`: words, their rows of the output (-1 for none), and their first column."""
    words, targets, first = held
    columns = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))
    wanted = columns // 16 % PARTS == part
    columns += gl.multiple_of(first, 16)
    if SHAPE.width % SHAPE.channels:
        wanted &= columns < SHAPE.width // 2
    rows = out.to(gl.pointer_type(gl.int32)) + targets.to(gl.int64) * (SHAPE.width // 2)
    gl.store(rows[:, None] + columns[None, :], words, (targets >= 0)[:, None] & wanted[None, :])
