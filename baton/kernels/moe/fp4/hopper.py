"""The FP4 product of `fp4_moe` for tiles of many pairs, in Gluon. It takes a folded stack, on Hopper alone.

One program runs on each multiprocessor. A warp group gathers operands into a ring of stages, running ahead across
tiles. Two more each own half of a tile's rows, and one widens weights while the other's products run.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.activations.triton_kernel import clamped_swiglu
from baton.kernels.moe.fp4.weights import STEP, widen

_WIDTHS = gl.constexpr((0, 64, 80, 96, 128))  # MMA widths; a tile uses the first that holds its pairs
_SIDES = gl.constexpr(2)  # warp groups that multiply
_THREADS = gl.constexpr(128)  # of a warp group
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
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
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    TOP_K: gl.constexpr,
    BLOCK_P: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    ring = (
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK_P, STEP], gl.NVMMASharedLayout(128, 8, rank=2)),
        gl.allocate_shared_memory(gl.uint8, [STAGES, BLOCK_N, 64], gl.NVMMASharedLayout(64, 8, rank=2)),
        gl.allocate_shared_memory(gl.int32, [STAGES, BLOCK_N], _FLAT),
    )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=_THREADS)
        mbarrier.init(drained.index(stage), count=_SIDES)
    await_inputs(True)
    task_count = gl.load(tiles + 3) * (ROWS // BLOCK_N)
    if gl.program_id(0) >= task_count:
        return
    work = (ring, filled, drained, order, tiles, task_count)
    results = (x_scales, row_scales, out, swiglu_limit)
    gl.warp_specialize(
        [
            (_multiply, (work, results, pair_weights, 0, ROWS, DEPTH, TOP_K)),
            (_multiply, (work, results, pair_weights, 1, ROWS, DEPTH, TOP_K)),
            (_gather, (work, x, codes, exponents, pair_weights is not None, ROWS, DEPTH, TOP_K)),
        ],
        [4, 4],
        [208, 88],
    )


@gluon.jit
def _load_tile(work: gl.tuple, task: gl.tensor, PARTS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A task is one of a tile's PARTS runs of rows. Indices past the last task are clamped to it."""
    tile = work[4] + 4 * (gl.minimum(task, work[5] - 1) // PARTS)
    return gl.load(tile), gl.load(tile + 1), gl.load(tile + 2)


@gluon.jit
def _places(tile: gl.tuple, COUNT: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.minimum(tile[1] + gl.arange(0, COUNT, LAYOUT), tile[2] - 1)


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
    ring, filled, drained, order, _, task_count = work
    x_ring, code_ring, shift_ring = ring
    stages: gl.constexpr = x_ring.shape[0]
    block_p: gl.constexpr = x_ring.shape[1]
    block_n: gl.constexpr = code_ring.shape[1]
    parts: gl.constexpr = ROWS // block_n
    x_layout: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    code_layout: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
    code_offsets = gl.arange(0, block_n, gl.SliceLayout(1, code_layout))[:, None] * 64
    code_offsets += gl.arange(0, 64, gl.SliceLayout(0, code_layout))[None, :]
    shift_offsets = gl.arange(0, block_n, gl.BlockedLayout([block_n // _THREADS], [32], [4], [0]))

    turn = 0
    following = _load_tile(work, gl.program_id(0), parts)
    for task in range(gl.program_id(0), task_count, gl.num_programs(0)):
        expert, first, end = following
        places = first + gl.arange(0, block_p, gl.SliceLayout(1, x_layout))
        present = places < end
        sources = gl.load(order + places, present, 0) // TOP_K if FROM_TOKENS else places
        following = _load_tile(work, task + gl.num_programs(0), parts)
        rows = x + sources[:, None].to(gl.int64) * DEPTH + gl.arange(0, STEP, gl.SliceLayout(0, x_layout))[None, :]
        first_row = expert.to(gl.int64) * (DEPTH // STEP * ROWS) + task % parts * block_n
        for step in range(DEPTH // STEP):
            stage, row = turn % stages, first_row + step * ROWS
            mbarrier.wait(drained.index(stage), (turn // stages & 1) ^ 1)
            async_copy.async_copy_global_to_shared(code_ring.index(stage), codes + row * 64 + code_offsets)
            async_copy.async_copy_global_to_shared(shift_ring.index(stage), exponents + row + shift_offsets)
            async_copy.async_copy_global_to_shared(x_ring.index(stage), rows + step * STEP, present[:, None])
            async_copy.mbarrier_arrive(filled.index(stage), increment_count=False)
            turn += 1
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
) -> None:
    ring, order, task_count, x_scales = work[0], work[3], work[5], results[0]
    block_p: gl.constexpr = ring[0].shape[1]
    block_n: gl.constexpr = ring[1].shape[1]
    parts: gl.constexpr = ROWS // block_n
    # Each load is a task ahead of the one that depends on it, so that the products never wait for memory.
    turn = 0
    stride = gl.num_programs(0)
    tile, following = _load_tile(work, gl.program_id(0), parts), _load_tile(work, gl.program_id(0) + stride, parts)
    pairs = gl.load(order + _places(tile, block_p, _SPREAD))
    for task in range(gl.program_id(0), task_count, stride):
        places = _places(tile, block_p, _SPREAD)
        if pair_weights is None:
            columns: gl.tuple = (pairs, gl.load(x_scales + places))
        else:
            columns = (places, gl.load(x_scales + pairs // TOP_K), gl.load(pair_weights + pairs))
        pairs = gl.load(order + _places(following, block_p, _SPREAD))
        later = _load_tile(work, task + 2 * stride, parts)
        count = gl.minimum(tile[2] - tile[1], block_p)
        share = (tile[0], task % parts * block_n + SIDE * (block_n // _SIDES), count, turn)
        for choice in gl.static_range(1, len(_WIDTHS.value)):
            if (count > _WIDTHS[choice - 1]) & (count <= _WIDTHS[choice]):
                _multiply_tile(work, results, share, columns, SIDE, ROWS, DEPTH, _WIDTHS[choice])
        turn += DEPTH // STEP
        tile, following = following, later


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
    share: gl.tuple,
    columns: gl.tuple,
    SIDE: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    """`columns` has each pair's row of the output and its scale, and before a SwiGLU, its weight."""
    ring, filled, drained = work[:3]
    x_ring, code_ring, shift_ring = ring
    _, row_scales, out, swiglu_limit = results
    expert, first_row, count, first_turn = share
    stages: gl.constexpr = x_ring.shape[0]
    rows: gl.constexpr = code_ring.shape[1] // _SIDES
    sizes: gl.constexpr = _run_sizes(WIDTH)
    by_row: gl.constexpr = gl.SliceLayout(1, _product_layout(sizes[0]))

    scales = gl.load(row_scales + expert * ROWS + first_row + gl.arange(0, rows, by_row))
    totals: gl.tuple = (gl.full([rows, sizes[0]], 0, gl.float32, _product_layout(sizes[0])),)
    if sizes[0] < WIDTH:
        totals += (gl.full([rows, sizes[1]], 0, gl.float32, _product_layout(sizes[1])),)
    for step in range(DEPTH // STEP):  # Triton 3.6 drops a loop-carried value that only bounds an inner loop
        turn = first_turn + step
        stage = turn % stages
        mbarrier.wait(filled.index(stage), turn // stages & 1)
        hopper.fence_async_shared()
        codes = code_ring.index(stage).slice(SIDE * rows, rows)
        shifts = shift_ring.index(stage).slice(SIDE * rows, rows)
        totals = _step(codes, shifts, x_ring.index(stage), totals)
        gl.thread_barrier()
        mbarrier.arrive(drained.index(stage))

    staged: gl.tuple = ()
    for kind in gl.static_range(len(columns)):
        staged += (gl.allocate_shared_memory(columns[kind].dtype, columns[kind].shape, _FLAT, columns[kind]),)
    for run in gl.static_range(len(totals)):
        _finish(totals[run], scales, staged, out, first_row, count, swiglu_limit, run * sizes[0], ROWS)


@gluon.jit
def _finish(
    total: gl.tensor,
    scales: gl.tensor,
    columns: gl.tuple,
    out: gl.tensor,
    first_row: gl.tensor,
    count: gl.tensor,
    swiglu_limit: gl.tensor,
    START: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """Scale and write the products of a tile's pairs from START on."""
    rows: gl.constexpr = total.shape[0]
    size: gl.constexpr = total.shape[1]
    total *= gl.convert_layout(scales, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]
    total *= columns[1].slice(START, size).load(gl.SliceLayout(0, total.type.layout))[None, :]
    if len(columns) == 2:
        _store(out + first_row, total, columns[0].slice(START, size), count - START, ROWS)
    else:
        gate, up = total.reshape(rows // 16, 2, 8, size).permute(0, 2, 3, 1).split()
        middle = clamped_swiglu(gate, up, swiglu_limit).reshape(rows // 2, size)
        middle *= columns[2].slice(START, size).load(gl.SliceLayout(0, middle.type.layout))[None, :]
        _store(out + first_row // 2, middle, columns[0].slice(START, size), count - START, ROWS // 2)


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
def _store(
    out: gl.tensor, values: gl.tensor, targets: gl.shared_memory_descriptor, count: gl.tensor, STRIDE: gl.constexpr
) -> None:
    """Write the first `count` columns of `values` as rows `targets` of `out`."""
    width: gl.constexpr = values.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    values = gl.convert_layout(values.to(out.dtype.element_ty).permute(1, 0), layout)
    targets = targets.load(gl.SliceLayout(1, layout))[:, None].to(gl.int64)
    present = gl.arange(0, targets.shape[0], gl.SliceLayout(1, layout))[:, None] < count
    gl.store(out + targets * STRIDE + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :], values, present)
