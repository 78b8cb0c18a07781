"""The Hopper kernel for steps of many tokens. An *item* is 64 heads of one token.

One program runs on each multiprocessor and takes item after item. Its warp groups hand tiles of 64 rows along. One
unpacks them (`hopper_gather`), one turns them into softmax weights, and two add the weighted rows to the outputs that
they hold.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels import hardware
from baton.kernels.attention.segments import NO_PEAK
from baton.kernels.attention.sparse.hopper_gather import Ring, Work, allocate_staging, gather, place
from baton.kernels.attention.sparse.hopper_outputs import finish_pieces, load_pieces, store_pieces
from baton.kernels.attention.sparse.hopper_queries import load_apart, load_turns, logit_scales, request_query, rotate
from baton.kernels.attention.sparse.hopper_tiles import (
    LEFT,
    LOGITS,
    PER_HEAD,
    ROTATED,
    ROW_FACTOR,
    SHARED,
    TILE,
    WIDTH,
    Shape,
    in_every_warp,
    row_counts,
)
from baton.kernels.attention.tile_softmax import add_totals, inverse_total, start_from_sinks, weigh
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.gemm.activations import Rows
from baton.kernels.sizes import cdiv

_ONE_BITS = gl.constexpr(0x3F80)  # in bfloat16
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# ptxas refuses products 256 wide in a kernel that starts with 128 registers a thread.
_OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))


def attend(query: tuple[Any, ...], lists: tuple[Any, ...], sinks: Tensor | None, outputs: Rows, shape: Shape) -> None:
    items = len(outputs.values) * cdiv(shape.heads, TILE.value)
    _attend_kernel[(min(items, hardware.multiprocessors(outputs.values.device)),)](
        *query, *lists, sinks, outputs.values, outputs.scales, items, shape,
        num_warps=8, maxnreg=128, launch_pdl=True, enable_fp_fusion=False,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["positions", "table_stride", "sequences", "items"])
def _attend_kernel(
    queries: gl.tensor,
    apart: gl.tuple,
    keys: gl.tensor,
    rotary: gl.tensor,
    scale: gl.tensor,
    query_eps: gl.tensor,
    positions: gl.tensor,
    window: gl.tuple,
    window_slots: gl.tensor,
    history: gl.tuple,
    history_slots: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    sinks: gl.tensor,
    outputs: gl.tensor,
    output_scales: gl.tensor,
    items: gl.tensor,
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
    work = Work(items, positions, window_slots)
    gl.warp_specialize(
        [
            (_accumulate, (ring, work, outputs, output_scales, rotary if keys is None else None, SHAPE)),
            (_score, (ring, work, query, queries, apart, sinks, rotary, scale, query_eps, SHAPE)),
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
    SHAPE: gl.constexpr,
) -> None:
    """Weighs tiles, as `take_tile` does."""
    token, first_head = place(gl.program_id(0), SHAPE)
    request_query(query, queries, token, first_head, SHAPE.heads)
    position = gl.load(work.positions + token)
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, first_head = place(item, SHAPE)
        _, _, stop = row_counts(work.window_slots, work.positions, token, SHAPE)
        next_item = item + gl.num_programs(0)
        if rotary is not None:
            turns = load_turns(rotary, position, LOGITS)
        position = gl.load(work.positions + place(gl.minimum(next_item, work.items - 1), SHAPE)[0])
        heads = first_head + gl.arange(0, TILE, PER_HEAD)
        peak, total = gl.full([TILE], NO_PEAK, gl.float32, PER_HEAD), gl.zeros([TILE], gl.float32, PER_HEAD)
        if sinks is not None:
            peak, total = start_from_sinks(gl.load(sinks + heads, heads < SHAPE.heads, 0.0))
        if len(apart):
            turned = rotate(load_apart(apart, token, heads, SHAPE.heads), turns * (1 / ROW_FACTOR), 1.0)

        gl.thread_barrier()  # otherwise ptxas would delay the loads above until the query has arrived
        async_copy.wait_group(0)
        gl.thread_barrier()
        scales = logit_scales(query, scale, query_eps)
        if rotary is None:
            turned = query.slice(WIDTH - ROTATED, ROTATED, 1).load(LOGITS)
        elif not len(apart):
            turns *= 1 / ROW_FACTOR if SHAPE.has_full_tails else 1
            turned = rotate(query.slice(WIDTH - ROTATED, ROTATED, 1).load(LOGITS), turns, 1.0)
        # Shared memory's bandwidth is the limit, so as much of the query as fits stays in registers.
        held = (
            query.slice(WIDTH - (1 if len(apart) else 2) * ROTATED, ROTATED, 1).load(LEFT),
            gl.convert_layout(turned, LEFT, assert_trivial=True),
        )
        hopper.fence_async_shared()
        gl.thread_barrier()
        if rotary is not None:
            halves = gl.arange(0, 2, in_every_warp(4, 1)) * (ROTATED // 2)
            _prefetch(rotary + position.to(gl.int64) * ROTATED + halves)

        for tile in range(stop):
            stage = turn & 1
            weights = ring.weights.index(stage % ring.weights.shape[0])
            mbarrier.wait(ring.filled.index(stage), turn >> 1 & 1)
            logits = _start_logits(query, held, ring.rows.index(stage), weights if len(apart) else None)
            masks = ring.masks.index(stage)
            any_absent = gl.min(masks.load(in_every_warp(4, 2)).to(gl.int16, bitcast=True).to(gl.int32), 0) < 0
            logits = hopper.warpgroup_mma_wait(0, deps=[logits])
            if any_absent:
                logits += masks.load(gl.SliceLayout(0, LOGITS)).to(gl.float32)[None, :]

            exact, own_peak, own_total = weigh(logits, scales)
            peak, total, decays, factors = add_totals((peak, total), (own_peak, own_total))
            shares = exact.to(gl.bfloat16) * factors.to(gl.bfloat16)[:, None]

            mbarrier.wait(ring.added, (turn & 1) ^ 1)
            if len(apart):  # another warp may still be reading the keys
                gl.thread_barrier()
            weights.store(shares)
            ring.decays.store(decays.to(gl.bfloat16))  # powers of two
            if tile == stop - 1:
                ring.norms.store(inverse_total(total) * ROW_FACTOR)
            hopper.fence_async_shared()
            gl.thread_barrier()
            mbarrier.arrive(ring.scored)
            turn += 1

        if next_item < work.items:
            next_token, next_head = place(next_item, SHAPE)
            request_query(query, queries, next_token, next_head, SHAPE.heads)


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
    logits = gl.zeros([TILE, TILE], gl.float32, LOGITS)
    for run in gl.static_range(len(lefts)):
        logits = hopper.warpgroup_mma(lefts[run], rights[run].permute((1, 0)), logits, use_acc=run > 0, is_async=True)
    return logits


@gluon.jit
def _accumulate(
    ring: Ring, work: Work, outputs: gl.tensor, scales: gl.tensor, rotary: gl.tensor, SHAPE: gl.constexpr
) -> None:
    turn = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        token, first_head = place(item, SHAPE)
        _, _, stop = row_counts(work.window_slots, work.positions, token, SHAPE)
        position = gl.load(work.positions + token)
        output = gl.zeros([TILE, WIDTH], gl.float32, _OUTPUT)
        norms = gl.zeros([TILE], gl.float32, gl.SliceLayout(1, _OUTPUT))
        for tile in range(stop):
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
        pieces = load_pieces(ring.rows.index(last), scales is not None)
        gl.thread_barrier()
        mbarrier.arrive(ring.drained.index(last))
        store_pieces(finish_pieces(pieces, rotary, position, SHAPE), outputs, scales, token, first_head, SHAPE.heads)


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, False, 1)
