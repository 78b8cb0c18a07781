"""One token's index scores on Hopper's FP8 tensor cores, for a query rounded as its keys are.

Each thread folds one block of a key straight into the registers that the tensor cores read. That shuffles the
channels, so the query is shuffled to match.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from baton.kernels.dependent_launch import await_inputs
from baton.kernels.indexer.logits.folding import WIDTH, fold_floats, fold_fp4, shuffle_channels, sum_heads

KEYS = gl.constexpr(128)
WARPS = 4

_QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
_WORDS = gl.constexpr(  # [key, block, word]
    gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], [8, 0, 0], [64, 0, 0]],
        lane_bases=[[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        warp_bases=[[16, 0, 0], [32, 0, 0]],
        block_bases=[],
        shape=[128, 4, 4],
    )
)
_CODES = gl.constexpr(  # [key, block, channel]
    gl.DistributedLinearLayout(
        reg_bases=[[0, 0, 1], [0, 0, 2], [0, 0, 4], [0, 0, 8], [0, 0, 16], [8, 0, 0], [64, 0, 0]],
        lane_bases=[[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        warp_bases=[[16, 0, 0], [32, 0, 0]],
        block_bases=[],
        shape=[128, 4, 32],
    )
)


@gluon.jit(do_not_specialize=["table", "table_stride", "sequences", "positions", "pool"])
def token_logits_kernel(
    queries: gl.tensor,
    weights: gl.tensor,
    values: gl.tensor,
    scales: gl.tensor,
    table: gl.tensor,
    table_stride: gl.tensor,
    sequences: gl.tensor,
    positions: gl.tensor,
    scores: gl.tensor,
    scores_stride: gl.tensor,
    lengths: gl.tensor,
    pool: gl.tensor,
    BLOCK_ROWS: gl.constexpr,
    RATIO: gl.constexpr,
    POOL_BLOCKS: gl.constexpr,
    POOL_BLOCK: gl.constexpr,
    HEADS: gl.constexpr,
    BITS: gl.constexpr,
) -> None:
    PRODUCTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEADS, 32])
    token = gl.program_id(0).to(gl.int64)
    start, step = gl.program_id(1) * KEYS, gl.num_programs(1) * KEYS
    await_inputs(True)
    length = (gl.load(positions + token) + 1) // RATIO
    blocks = table + gl.load(sequences + token).to(gl.int64) * table_stride
    if pool is not None:
        length -= gl.maximum((length + POOL_BLOCK - 1) // POOL_BLOCK - POOL_BLOCKS, 0) * POOL_BLOCK
        pool += token * POOL_BLOCKS
    gl.store(lengths + token, length, start == 0)
    if start < length:
        heads = token * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, _QUERY))[:, None]
        query = gl.load(queries + heads * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _QUERY))[None, :])
        weight = gl.load(weights + token * HEADS + gl.arange(0, HEADS, gl.SliceLayout(0, PRODUCTS))).to(gl.float32)
        slots = _slots(blocks, pool, start, length, BLOCK_ROWS, POOL_BLOCK)
        next_slots = _slots(blocks, pool, start + step, length, BLOCK_ROWS, POOL_BLOCK)
        packed, packed_scales = _fetch(values, scales, slots, BITS)
        query, query_scales = fold_floats(query)
        weight *= gl.convert_layout(query_scales, gl.SliceLayout(0, PRODUCTS))
        shared_query = gl.allocate_shared_memory(gl.float8e4nv, [HEADS, WIDTH], _SHARED, shuffle_channels(query))
        fence_async_shared()
        gl.thread_barrier()
        for first in range(start, length, step):
            if BITS == 8:
                keys, factors = packed.reshape(KEYS, WIDTH).to(gl.float8e4nv, bitcast=True), packed_scales
            else:
                keys, factors = fold_fp4(packed, packed_scales)
            keys = gl.convert_layout(shuffle_channels(keys), gl.DotOperandLayout(0, PRODUCTS, 4), assert_trivial=True)
            packed, packed_scales = _fetch(values, scales, next_slots, BITS)
            next_slots = _slots(blocks, pool, first + 2 * step, length, BLOCK_ROWS, POOL_BLOCK)
            products = gl.zeros([KEYS, HEADS], gl.float32, PRODUCTS)
            products = warpgroup_mma(keys, shared_query.permute((1, 0)), products, use_acc=False)
            sums = sum_heads(products, weight, 1).reshape(KEYS)
            sums = gl.convert_layout(sums, gl.SliceLayout(1, PRODUCTS), assert_trivial=True)
            sums *= gl.convert_layout(factors, gl.SliceLayout(1, PRODUCTS), assert_trivial=True)
            columns = first + gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCTS))
            gl.store(scores + token * scores_stride + columns, sums, columns < length)


@gluon.jit
def _slots(
    blocks: gl.tensor,
    pool: gl.tensor,
    first: gl.tensor,
    length: gl.tensor,
    BLOCK_ROWS: gl.constexpr,
    POOL_BLOCK: gl.constexpr,
) -> gl.tensor:
    """Indices past the end are clamped to the last key, so that no load needs a mask."""
    indices = gl.minimum(first + gl.arange(0, KEYS, gl.SliceLayout(1, gl.SliceLayout(2, _WORDS))), length - 1)
    indices = indices.to(gl.uint32)
    if pool is not None:
        indices = gl.load(pool + indices // POOL_BLOCK).to(gl.uint32) * POOL_BLOCK + indices % POOL_BLOCK
    return gl.load(blocks + indices // BLOCK_ROWS).to(gl.uint32) * BLOCK_ROWS + indices % BLOCK_ROWS


@gluon.jit
def _fetch(values: gl.tensor, scales: gl.tensor, slots: gl.tensor, BITS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each thread loads one block of each of its keys."""
    LAYOUT: gl.constexpr = _CODES if BITS == 8 else _WORDS
    COUNT: gl.constexpr = 32 if BITS == 8 else 4
    slots = gl.convert_layout(slots, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True).to(gl.int64)
    blocks = slots[:, None] * 4 + gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    within = gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    cells = blocks[:, :, None] * COUNT + within
    if BITS == 8:
        loaded = gl.load(values + cells), gl.load(scales.to(gl.pointer_type(gl.float32)) + slots)
    else:
        loaded = gl.load(values.to(gl.pointer_type(gl.int32)) + cells), gl.load(scales + blocks)
    return loaded
