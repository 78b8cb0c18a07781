"""`sparse_attention`, and `latent_attention` over lists, in Gluon: for Hopper GPUs, bfloat16 and packed 512-wide rows.

One program runs on each multiprocessor, and its warp groups hand tiles of 64 rows along. One unpacks them
(`hopper_gather`), one turns them into softmax weights, and two add the weighted rows to the outputs that they hold.
With few tokens, those two store the tiles instead: see `tile_softmax`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels import hardware
from baton.kernels.attention.attended_rows import Listed, Paged, history_operands
from baton.kernels.attention.segments import LOG2_E, NO_PEAK
from baton.kernels.attention.sparse.hopper_gather import allocate_staging, gather
from baton.kernels.attention.sparse.hopper_tiles import (
    ROTATED,
    ROW_FACTOR,
    SHARED,
    TILE,
    WIDTH,
    Ring,
    Shape,
    Work,
    in_every_warp,
    place,
    span,
)
from baton.kernels.attention.tile_softmax import (
    Tiling,
    add_stored_tiles,
    add_totals,
    inverse_total,
    split_count,
    start_from_sinks,
    tile_peak,
    tile_storage,
)
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.exact_sum import from_fixed_point, to_fixed_point
from baton.kernels.sizes import cdiv, next_power_of_2

_TILING = Tiling(TILE.value, TILE.value, 8)
_ONE_BITS = gl.constexpr(0x3F80)  # in bfloat16
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _LOGITS.value, 2))
_PER_HEAD = gl.constexpr(gl.SliceLayout(1, _LOGITS.value))
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
# ptxas refuses products 256 wide in a kernel that starts with 128 registers a thread.
_OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))


def attend(
    queries: Tensor,
    rotary: Tensor | None,
    positions: Tensor,
    scale: float,
    window: Listed,
    history: Listed | Paged | None,
    outputs: Tensor,
    *,
    sinks: Tensor | None = None,
    query_eps: float | None = None,
    apart: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Latent attention gives its list as the window, and its rotated queries and keys `apart`.

    If it rotates nothing, it gives no `rotary` either.
    """
    tokens, heads, _ = queries.shape
    tiles = sum(cdiv(each.longest, TILE.value) for each in (window, history) if each is not None)
    splits = split_count(queries, _TILING, tiles)
    stored = tile_storage(queries, _TILING, tiles) if splits > 1 else None
    items = tokens * splits * cdiv(heads, TILE.value)
    turning = (None,) * 4 if apart is None else (*apart, *apart[0].stride()[:2])
    *source, history_count, paged = history_operands(history)
    codecs = window.rows.codec, (history or window).rows.codec
    ended_lanes = next_power_of_2(window.longest) if window.ended else 0
    shape = Shape(
        heads,
        *codecs,
        window.longest,
        history_count,
        paged,
        ended_lanes,
        sinks is None,
        any(each[4] for each in codecs),
    )
    _attend_kernel[(min(items, hardware.multiprocessors(queries.device)),)](
        *(queries, *turning, sinks, rotary, positions, scale * LOG2_E.value, query_eps, outputs, tuple(stored or ())),
        *(tiles, items, splits, window.rows.values, window.rows.scales, window.slots, *source, shape),
        num_warps=_TILING.warps,
        maxnreg=128,
        launch_pdl=True,
        enable_fp_fusion=False,
    )
    if stored:
        factors = ROW_FACTOR.value, 1 / ROW_FACTOR.value if shape.has_full_tails else 1.0
        add_stored_tiles(stored, _TILING, sinks, None if apart else rotary, positions, outputs, factors)


@gluon.jit(do_not_specialize=["positions", "tiles", "items", "splits", "table_stride", "sequences"])
def _attend_kernel(
    queries: gl.tensor,
    turning: gl.tensor,
    keys: gl.tensor,
    token_stride: gl.tensor,
    head_stride: gl.tensor,
    sinks: gl.tensor,
    rotary: gl.tensor,
    positions: gl.tensor,
    scale: gl.tensor,
    query_eps: gl.tensor,
    outputs: gl.tensor,
    stored: gl.tuple,
    tiles: gl.tensor,
    items: gl.tensor,
    splits: gl.tensor,
    window_values: gl.tensor,
    window_scales: gl.tensor,
    window_slots: gl.tensor,
    history_values: gl.tensor,
    history_scales: gl.tensor,
    history_slots: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    query = gl.allocate_shared_memory(gl.bfloat16, [TILE, WIDTH], SHARED)
    staging = allocate_staging()
    ring = Ring(
        gl.allocate_shared_memory(gl.bfloat16, [2, TILE, WIDTH], SHARED),
        gl.allocate_shared_memory(gl.bfloat16, [2, TILE], _VECTOR),
        gl.allocate_shared_memory(gl.bfloat16, [1 if keys is None else 2, TILE, TILE], SHARED),
        gl.allocate_shared_memory(gl.bfloat16, [TILE], _VECTOR),
        gl.allocate_shared_memory(gl.float32, [TILE], _VECTOR),
        _barriers(2),
        _barriers(1).index(0),
        _barriers(1).index(0),
        _barriers(2),
    )
    await_inputs(True)
    work = Work(items, splits if len(stored) else 1, positions, window_slots)
    window = window_values, window_scales
    history = window if history_slots is None else (history_values, history_scales)
    apart = () if turning is None else (turning, token_stride, head_stride)
    gl.warp_specialize(
        [
            (_consume, (ring, work, outputs, rotary if keys is None else None, stored, tiles, SHAPE)),
            (_score, (ring, work, query, queries, apart, sinks, rotary, scale, query_eps, stored, tiles, SHAPE)),
            (gather, (ring, work, staging, window, history, keys, history_slots, table_stride, sequences, SHAPE)),
        ],
        [4, 4],
        [104, 88],
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit
def _score(
    ring: Ring,
    work: Work,
    query: gl.shared_memory_descriptor,
    queries: gl.tensor,
    apart: gl.tuple,
    sinks: gl.tensor,
    rotary: gl.tensor,
    scale: gl.tensor,
    query_eps: gl.tensor,
    stored: gl.tuple,
    tiles: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Weighs tiles, as `take_tile` does."""
    _request_query(work, gl.program_id(0), query, queries, SHAPE)
    position = gl.load(work.positions + place(work, gl.program_id(0), SHAPE)[0])
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, split, first_head = place(work, item, SHAPE)
        first, stop, _, _, count = span(work, token, split, SHAPE)
        next_item = item + gl.num_programs(0)
        if rotary is not None:
            turns = _load_turns(rotary, position, _LOGITS)
        position = gl.load(work.positions + place(work, gl.minimum(next_item, work.items - 1), SHAPE)[0])
        heads = first_head + gl.arange(0, TILE, _PER_HEAD)
        peak, total = gl.full([TILE], NO_PEAK, gl.float32, _PER_HEAD), gl.zeros([TILE], gl.float32, _PER_HEAD)
        if sinks is not None and not len(stored):
            peak, total = start_from_sinks(gl.load(sinks + heads, heads < SHAPE.heads, 0.0))
        if len(apart):
            channels = gl.arange(0, ROTATED, gl.SliceLayout(0, _LOGITS))[None, :]
            turning = apart[0] + token * apart[1] + heads[:, None] * apart[2] + channels
            turned = _rotate(gl.load(turning, heads[:, None] < SHAPE.heads, 0.0), turns * (1 / ROW_FACTOR), 1.0)

        gl.thread_barrier()  # otherwise ptxas would delay the loads above until the query has arrived
        async_copy.wait_group(0)
        gl.thread_barrier()
        scales = gl.full([TILE], ROW_FACTOR, gl.float32, _PER_HEAD) * scale
        if query_eps is not None:
            scales *= gl.rsqrt(_sums_of_squares(query) / WIDTH + query_eps)
        if rotary is None:
            turned = query.slice(WIDTH - ROTATED, ROTATED, 1).load(_LOGITS)
        elif not len(apart):
            turns *= 1 / ROW_FACTOR if SHAPE.has_full_tails else 1
            turned = _rotate(query.slice(WIDTH - ROTATED, ROTATED, 1).load(_LOGITS), turns, 1.0)
        # Shared memory's bandwidth is the limit, so as much of the query as fits stays in registers.
        held = (
            query.slice(WIDTH - (1 if len(apart) else 2) * ROTATED, ROTATED, 1).load(_LEFT),
            gl.convert_layout(turned, _LEFT, assert_trivial=True),
        )
        hopper.fence_async_shared()
        gl.thread_barrier()
        if rotary is not None:
            halves = gl.arange(0, 2, in_every_warp(4, 1)) * (ROTATED // 2)
            _prefetch(rotary + position.to(gl.int64) * ROTATED + halves)

        for tile in range(first, stop):
            stage = turn & 1
            weights = ring.weights.index(stage % ring.weights.shape[0])
            mbarrier.wait(ring.filled.index(stage), turn >> 1 & 1)
            logits = _start_logits(query, held, ring.rows.index(stage), weights if len(apart) else None)
            masks = ring.masks.index(stage)
            any_absent = gl.min(masks.load(in_every_warp(4, 2)).to(gl.int16, bitcast=True).to(gl.int32), 0) < 0
            logits = hopper.warpgroup_mma_wait(0, deps=[logits])
            if any_absent:
                logits += masks.load(gl.SliceLayout(0, _LOGITS)).to(gl.float32)[None, :]

            own_peak = tile_peak(gl.max(logits, 1), scales)
            exact = gl.exp2(gl.fma(logits, scales[:, None], -own_peak[:, None]))
            shares, own_total = exact.to(gl.bfloat16), from_fixed_point(gl.sum(to_fixed_point(exact), 1))
            if len(stored):
                totals = stored[2] + (token * tiles + tile) * (2 * SHAPE.heads) + heads
                gl.store(totals, own_peak, heads < SHAPE.heads)
                gl.store(totals + SHAPE.heads, own_total, heads < SHAPE.heads)
            else:
                peak, total, decays, factors = add_totals((peak, total), (own_peak, own_total))
                shares *= factors.to(gl.bfloat16)[:, None]

            mbarrier.wait(ring.added, (turn & 1) ^ 1)
            if len(apart):  # another warp may still be reading the keys
                gl.thread_barrier()
            weights.store(shares)
            if not len(stored):
                ring.decays.store(decays.to(gl.bfloat16))  # powers of two
                if tile == stop - 1:
                    ring.norms.store(inverse_total(total) * ROW_FACTOR)
            hopper.fence_async_shared()
            gl.thread_barrier()
            mbarrier.arrive(ring.scored)
            turn += 1

        if next_item < work.items:
            _request_query(work, next_item, query, queries, SHAPE)
        if len(stored):
            gl.store(stored[3] + token, count)


@gluon.jit
def _start_logits(
    query: gl.shared_memory_descriptor,
    held: gl.tuple,
    rows: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
) -> gl.tensor:
    """`held` is the query's last two runs of 64 channels. Any `keys` follow the rows' channels."""
    lefts: gl.tuple = (query.slice(0, 256, 1), query.slice(256, 128, 1))
    rights: gl.tuple = (rows.slice(0, 256, 1), rows.slice(256, 128, 1), rows.slice(384, 64, 1), rows.slice(448, 64, 1))
    if keys is not None:
        lefts += (query.slice(384, 64, 1),)
        rights += (keys,)
    lefts += held
    logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
    for run in gl.static_range(len(lefts)):
        logits = hopper.warpgroup_mma(lefts[run], rights[run].permute((1, 0)), logits, use_acc=run > 0, is_async=True)
    return logits


@gluon.jit
def _consume(
    ring: Ring,
    work: Work,
    outputs: gl.tensor,
    rotary: gl.tensor,
    stored: gl.tuple,
    tiles: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    if len(stored):
        _store_tiles(ring, work, stored, tiles, SHAPE)
    else:
        _accumulate(ring, work, outputs, rotary, SHAPE)


@gluon.jit
def _store_tiles(ring: Ring, work: Work, stored: gl.tuple, tiles: gl.tensor, SHAPE: gl.constexpr) -> None:
    entries = gl.arange(0, TILE, gl.SliceLayout(1, _COPY))[:, None]
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, split, first_head = place(work, item, SHAPE)
        first, stop, _, _, _ = span(work, token, split, SHAPE)
        for tile in range(first, stop):
            stage, own = turn & 1, token * tiles + tile
            mbarrier.wait(ring.filled.index(stage), turn >> 1 & 1)
            if first_head == 0:
                cells = entries * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _COPY))[None, :]
                gl.store(stored[0] + own * (TILE * WIDTH) + cells, ring.rows.index(stage).load(_COPY))
            mbarrier.wait(ring.scored, stage)
            weights = ring.weights.index(stage % ring.weights.shape[0]).load(_COPY)
            targets = stored[1] + (own * SHAPE.heads + first_head + entries) * TILE
            targets += gl.arange(0, TILE, gl.SliceLayout(0, _COPY))[None, :]
            gl.store(targets, weights, first_head + entries < SHAPE.heads)
            gl.thread_barrier()
            mbarrier.arrive(ring.drained.index(stage))
            mbarrier.arrive(ring.added)
            turn += 1


@gluon.jit
def _accumulate(ring: Ring, work: Work, outputs: gl.tensor, rotary: gl.tensor, SHAPE: gl.constexpr) -> None:
    """With a rotary table, outputs are turned back from their positions."""
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, split, first_head = place(work, item, SHAPE)
        first, stop, _, _, _ = span(work, token, split, SHAPE)
        if rotary is not None:
            position = gl.load(work.positions + token)
        output = gl.zeros([TILE, WIDTH], gl.float32, _OUTPUT)
        norms = gl.zeros([TILE], gl.float32, gl.SliceLayout(1, _OUTPUT))
        for tile in range(first, stop):
            stage = turn & 1
            mbarrier.wait(ring.scored, stage)
            if gl.max(ring.decays.load(in_every_warp(8, 2)).to(gl.int16, bitcast=True).to(gl.int32) ^ _ONE_BITS, 0) > 0:
                output *= ring.decays.load(gl.SliceLayout(1, _OUTPUT)).to(gl.float32)[:, None]
            weights = ring.weights.index(stage % ring.weights.shape[0])
            output = hopper.warpgroup_mma(weights, ring.rows.index(stage), output, is_async=True)
            norms = ring.norms.load(gl.SliceLayout(1, _OUTPUT))
            output = hopper.warpgroup_mma_wait(0, deps=[output])
            gl.thread_barrier()
            mbarrier.arrive(ring.drained.index(stage), pred=tile < stop - 1)
            mbarrier.arrive(ring.added)
            turn += 1

        # The last tile's buffer rearranges the outputs into whole cache lines.
        last = (turn - 1) & 1
        ring.rows.index(last).store((output * norms[:, None]).to(gl.bfloat16))
        gl.thread_barrier()
        pieces: gl.tuple = ()
        for start in gl.static_range(0, WIDTH, ROTATED):
            pieces += (ring.rows.index(last).slice(start, ROTATED, 1).load(_COPY),)
        gl.thread_barrier()
        mbarrier.arrive(ring.drained.index(last))
        if rotary is not None:
            turns = _load_turns(rotary, position, _COPY)
        heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _COPY))[:, None]
        targets = outputs + (token * SHAPE.heads + heads) * WIDTH
        targets += gl.arange(0, ROTATED, gl.SliceLayout(0, _COPY))[None, :]
        for index in gl.static_range(len(pieces)):
            piece = pieces[index]
            if SHAPE.has_full_tails and index == len(pieces) - 1:
                piece *= gl.full([], 1 / ROW_FACTOR, gl.bfloat16)
            if rotary is not None and index == len(pieces) - 1:
                piece = _rotate(piece, turns, -1.0)
            gl.store(targets + index * ROTATED, piece, heads < SHAPE.heads)


@gluon.jit
def _request_query(
    work: Work, item: gl.tensor, query: gl.shared_memory_descriptor, queries: gl.tensor, SHAPE: gl.constexpr
) -> None:
    """Missing heads become zeros."""
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    token, _, first_head = place(work, item, SHAPE)
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None]
    pointers = queries + token * (SHAPE.heads * WIDTH) + heads * WIDTH
    pointers += gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]
    async_copy.async_copy_global_to_shared(query, pointers, heads < SHAPE.heads if SHAPE.heads % TILE else None)
    async_copy.commit_group()


@gluon.jit
def _sums_of_squares(query: gl.shared_memory_descriptor) -> gl.tensor:
    """Summed as a product with ones, which takes a quarter of the instructions."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    sums = gl.zeros([TILE, 8], gl.float32, SUMS)
    ones = gl.full([TILE, 8], 1, gl.bfloat16, gl.DotOperandLayout(1, SUMS, 2))
    for start in gl.static_range(0, WIDTH, TILE):
        run = query.slice(start, TILE, 1).load(gl.DotOperandLayout(0, SUMS, 2))
        sums += hopper.mma_v2(run * run, ones, gl.zeros_like(sums))
    return gl.convert_layout(gl.max(sums, 1), _PER_HEAD, assert_trivial=True)


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def _load_turns(rotary: gl.tensor, position: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.load(rotary + position.to(gl.int64) * ROTATED + gl.arange(0, ROTATED, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def _rotate(tail: gl.tensor, turns: gl.tensor, DIRECTION: gl.constexpr) -> gl.tensor:
    turns, wide = gl.broadcast(turns, tail.to(gl.float32))
    cos, sin = turns.reshape(TILE, ROTATED // 2, 2).split()
    first, second = wide.reshape(TILE, ROTATED // 2, 2).split()
    sin *= DIRECTION
    rotated = gl.join(first * cos - second * sin, first * sin + second * cos).reshape(TILE, ROTATED)
    return gl.convert_layout(rotated.to(gl.bfloat16), tail.type.layout, assert_trivial=True)
