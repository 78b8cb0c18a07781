"""The FP4 product of `fp4_moe` for tiles of many pairs, in Gluon. It takes a folded stack, on Hopper alone.

One program runs on each multiprocessor. A warp group gathers operands into a ring of stages, running ahead across
tiles. Two more each own half of a tile's rows, and one widens weights while the other's products run.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels.activations import clamped_swiglu
from baton.kernels.fp4_weights import STEP, widen
from baton.kernels.overlap import await_inputs

_WIDTHS = gl.constexpr((0, 32, 64, 80, 96, 128))  # of products, in pairs
_THREADS = gl.constexpr(128)  # of a warp group


@gluon.jit(do_not_specialize=["tile_count"])
def pipelined_product_kernel(
    x: gl.tensor,
    x_scales: gl.tensor,
    codes: gl.tensor,
    exponents: gl.tensor,
    row_scales: gl.tensor,
    out: gl.tensor,
    order: gl.tensor,
    tiles: gl.tensor,
    pair_weights: gl.tensor,
    swiglu_limit: gl.tensor,
    tile_count: gl.tensor,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    TOP_K: gl.constexpr,
    BLOCK_P: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    NARROW: gl.constexpr,
) -> None:
    """With NARROW, a tile that is not full takes a narrower product."""
    half: gl.constexpr = BLOCK_N // 2
    ring = (
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK_P, STEP], gl.NVMMASharedLayout(128, 8, rank=2)),
        gl.allocate_shared_memory(gl.uint8, [2 * STAGES, half, 64], gl.NVMMASharedLayout(64, 8, rank=2)),
        gl.allocate_shared_memory(gl.int32, [2 * STAGES, half], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=_THREADS)
        mbarrier.init(drained.index(stage), count=2)
    await_inputs(True)
    work = (ring, filled, drained, order, tiles, tile_count)
    results = (x_scales, row_scales, out, swiglu_limit)
    gl.warp_specialize(
        [
            (_multiply, (work, results, pair_weights, 0, ROWS, DEPTH, TOP_K, NARROW)),
            (_multiply, (work, results, pair_weights, 1, ROWS, DEPTH, TOP_K, NARROW)),
            (_gather, (work, x, codes, exponents, pair_weights is not None, ROWS, DEPTH, TOP_K)),
        ],
        [4, 4],
        [208, 88],
    )


@gluon.jit
def _next_work(
    tiles: gl.tensor, tile_count: gl.tensor, tile: gl.tensor, part: gl.tensor, PARTS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Carry `part` over into later tiles. Empty ones do not count, so that every program gets an even share."""
    parts = _parts(tiles, tile_count, tile, PARTS)
    while (part >= parts) & (tile < tile_count):
        part -= parts
        tile += 1
        parts = _parts(tiles, tile_count, tile, PARTS)
    return tile, part


@gluon.jit
def _parts(tiles: gl.tensor, tile_count: gl.tensor, tile: gl.tensor, PARTS: gl.constexpr) -> gl.tensor:
    tiles += 4 * gl.minimum(tile, tile_count - 1)
    return gl.where(gl.load(tiles + 1) < gl.load(tiles + 2), PARTS, 0)


@gluon.jit
def _gather(
    work: gl.tuple,
    x: gl.tensor,
    codes: gl.tensor,
    exponents: gl.tensor,
    FROM_TOKENS: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    TOP_K: gl.constexpr,
) -> None:
    ring, filled, drained, order, tiles, tile_count = work
    x_ring, code_ring, shift_ring = ring
    stages: gl.constexpr = x_ring.shape[0]
    block_p: gl.constexpr = x_ring.shape[1]
    half: gl.constexpr = code_ring.shape[1]
    x_layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    code_layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    code_offsets = gl.arange(0, half, gl.SliceLayout(1, code_layout))[:, None] * 64
    code_offsets += gl.arange(0, 64, gl.SliceLayout(0, code_layout))[None, :]
    shift_offsets = gl.arange(0, half, gl.BlockedLayout([1], [32], [4], [0]))

    turn = 0
    tile, part = _next_work(tiles, tile_count, gl.to_tensor(0), gl.program_id(0), ROWS // (2 * half))
    while tile < tile_count:
        places = gl.load(tiles + 4 * tile + 1) + gl.arange(0, block_p, gl.SliceLayout(1, x_layout))
        present = places < gl.load(tiles + 4 * tile + 2)
        sources = gl.load(order + places, present, 0) // TOP_K if FROM_TOKENS else places
        rows = x + sources[:, None].to(gl.int64) * DEPTH + gl.arange(0, STEP, gl.SliceLayout(0, x_layout))[None, :]
        first_row = gl.load(tiles + 4 * tile).to(gl.int64) * (DEPTH // STEP * ROWS) + part * (2 * half)
        for step in range(DEPTH // STEP):
            stage = turn % stages
            mbarrier.wait(drained.index(stage), (turn // stages & 1) ^ 1)
            async_copy.async_copy_global_to_shared(x_ring.index(stage), rows + step * STEP, present[:, None])
            for side in gl.static_range(2):
                row = first_row + (step * ROWS + side * half)
                async_copy.async_copy_global_to_shared(
                    code_ring.index(2 * stage + side), codes + row * 64 + code_offsets
                )
                async_copy.async_copy_global_to_shared(
                    shift_ring.index(2 * stage + side), exponents + row + shift_offsets
                )
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            turn += 1
        tile, part = _next_work(tiles, tile_count, tile, part + gl.num_programs(0), ROWS // (2 * half))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _multiply(
    work: gl.tuple,
    results: gl.tuple,
    pair_weights: gl.tensor,
    SIDE: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    TOP_K: gl.constexpr,
    NARROW: gl.constexpr,
) -> None:
    ring, tiles, tile_count = work[0], work[4], work[5]
    half: gl.constexpr = ring[1].shape[1]
    turn = 0
    tile, part = _next_work(tiles, tile_count, gl.to_tensor(0), gl.program_id(0), ROWS // (2 * half))
    while tile < tile_count:
        expert, first, end = gl.load(tiles + 4 * tile), gl.load(tiles + 4 * tile + 1), gl.load(tiles + 4 * tile + 2)
        task = (expert, first, end, (2 * part + SIDE) * half, turn)
        count = gl.minimum(end - first, ring[0].shape[1])
        if NARROW:
            for choice in gl.static_range(1, len(_WIDTHS.value)):
                if (count > _WIDTHS[choice - 1]) & (count <= _WIDTHS[choice]):
                    _multiply_tile(work, results, pair_weights, task, SIDE, ROWS, DEPTH, TOP_K, _WIDTHS[choice])
        else:
            _multiply_tile(work, results, pair_weights, task, SIDE, ROWS, DEPTH, TOP_K, ring[0].shape[1])
        turn += DEPTH // STEP
        tile, part = _next_work(tiles, tile_count, tile, part + gl.num_programs(0), ROWS // (2 * half))


@gluon.constexpr_function
def _run_sizes(width: int) -> tuple[int, ...]:
    """A tensor's sides are powers of two, so other widths take two products."""
    head = 1 << (width.bit_length() - 1)
    return (head, width - head) if head < width else (head,)


@gluon.constexpr_function
def _product_layout(pairs: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, pairs, 32])


@gluon.jit
def _multiply_tile(
    work: gl.tuple,
    results: gl.tuple,
    pair_weights: gl.tensor,
    task: gl.tuple,
    SIDE: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    TOP_K: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    sizes: gl.constexpr = _run_sizes(WIDTH)
    runs: gl.constexpr = 1 + (sizes[0] < WIDTH)
    ring, filled, drained, order = work[:4]
    x_ring, code_ring, shift_ring = ring
    x_scales, row_scales, out, swiglu_limit = results
    expert, first, end, first_row, turn = task
    stages: gl.constexpr = x_ring.shape[0]
    half: gl.constexpr = code_ring.shape[1]
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])

    # Fetched before the products, so that nothing waits for memory after them.
    scales = gl.load(row_scales + expert * ROWS + first_row + gl.arange(0, half, _rows_of(sizes[0])))
    totals: gl.tuple = ()
    columns: gl.tuple = ()  # for each run, its pairs' rows of the output, their scales, and any weights
    for run in gl.static_range(runs):
        places = gl.minimum(first + run * sizes[0] + gl.arange(0, sizes[run], spread), end - 1)
        pairs = gl.load(order + places)
        if pair_weights is None:
            columns += ((pairs, gl.load(x_scales + places)),)
        else:
            columns += ((places, gl.load(x_scales + pairs // TOP_K), gl.load(pair_weights + pairs)),)
        totals += (gl.full([half, sizes[run]], 0, gl.float32, _product_layout(sizes[run])),)

    for _ in range(DEPTH // STEP):
        stage = turn % stages
        mbarrier.wait(filled.index(stage), turn // stages & 1)
        mine = 2 * stage + SIDE
        totals = _step(code_ring.index(mine), shift_ring.index(mine), x_ring.index(stage), totals)
        gl.thread_barrier()
        mbarrier.arrive(drained.index(stage))
        turn += 1

    for run in gl.static_range(runs):
        total, targets, count = totals[run], columns[run][0], end - first - run * sizes[0]
        total *= gl.convert_layout(scales, _rows_of(sizes[run]), assert_trivial=True)[:, None]
        total *= gl.convert_layout(columns[run][1], gl.SliceLayout(0, total.type.layout))[None, :]
        if pair_weights is None:
            _store(out + first_row, total, targets, count, ROWS)
        else:
            gate, up = total.reshape(half // 16, 2, 8, sizes[run]).permute(0, 2, 3, 1).split()
            middle = clamped_swiglu(gate, up, swiglu_limit).reshape(half // 2, sizes[run])
            middle *= gl.convert_layout(columns[run][2], gl.SliceLayout(0, middle.type.layout))[None, :]
            _store(out + first_row // 2, middle, targets, count, ROWS // 2)


@gluon.constexpr_function
def _rows_of(pairs: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, _product_layout(pairs))


@gluon.jit
def _step(
    codes: gl.shared_memory_descriptor,
    shifts: gl.shared_memory_descriptor,
    x: gl.shared_memory_descriptor,
    totals: gl.tuple,
) -> gl.tuple:
    """Add 128 columns' products, widening each block of 32 while the one before is multiplied."""
    rows: gl.constexpr = totals[0].shape[0]
    packed = codes.load(gl.DotOperandLayout(0, totals[0].type.layout, 4))
    even, odd = packed.reshape(rows, 2, 2, 16).permute(0, 3, 1, 2).split()
    blocks = (even.split(), odd.split())
    words = shifts.load(gl.SliceLayout(1, blocks[0][0].type.layout))[:, None]
    pending: gl.tuple = ()
    for run in gl.static_range(len(totals)):
        pending += (hopper.warpgroup_mma_init(totals[run]),)
    for block in gl.static_range(4):
        first, second = widen(blocks[block % 2][block // 2], (words >> 8 * block) & 0xFF)
        weights = gl.join(first, second).permute(0, 2, 1).reshape(rows, 32).to(gl.float8e4nv, bitcast=True)
        issued: gl.tuple = ()
        for run in gl.static_range(len(totals)):
            left = gl.convert_layout(weights, gl.DotOperandLayout(0, totals[run].type.layout, 4), assert_trivial=True)
            right = x.slice(run * totals[0].shape[1], totals[run].shape[1]).slice(32 * block, 32, dim=1).permute((1, 0))
            issued += (hopper.warpgroup_mma(left, right, pending[run], is_async=True),)
        pending = issued
    done = hopper.warpgroup_mma_wait(0, pending)
    return done if len(totals) > 1 else (done,)


@gluon.jit
def _store(out: gl.tensor, values: gl.tensor, targets: gl.tensor, count: gl.tensor, STRIDE: gl.constexpr) -> None:
    """Write the first `count` columns of `values` as rows `targets` of `out`."""
    width: gl.constexpr = values.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    values = gl.convert_layout(values.to(out.dtype.element_ty).permute(1, 0), layout)
    targets = gl.convert_layout(targets, gl.SliceLayout(1, layout))[:, None].to(gl.int64)
    present = gl.arange(0, targets.shape[0], gl.SliceLayout(1, layout))[:, None] < count
    gl.store(out + targets * STRIDE + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :], values, present)
