"""One token's index scores on Hopper's FP8 tensor cores, for a query rounded as its keys are.

Keys arrive in a ring in shared memory, where the tensor cores read FP8 ones. Of an FP4 key, each thread folds one block
straight into the registers that they read. That shuffles the channels, so the query is shuffled to match.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from baton.kernels.dependent_launch import await_inputs
from baton.kernels.indexer.logits.folding import WIDTH, fold_floats, fold_fp4, shuffle_channels, sum_heads

KEYS = gl.constexpr(128)
WARPS = 4

_QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
_ROWS = gl.constexpr(gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_FP8_COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_FP4_COPY = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_WORDS = gl.constexpr(  # [key, word]
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [64, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[128, 16],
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
        STAGES: gl.constexpr = 2 if BITS == 8 else 3  # so that four programs share a multiprocessor
        if BITS == 8:
            codes = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, KEYS, WIDTH], _SHARED)
        else:
            codes = gl.allocate_shared_memory(gl.int32, [STAGES, KEYS, WIDTH // 8], _ROWS)
        ring = codes, gl.allocate_shared_memory(gl.int32, [STAGES, KEYS], _FLAT)
        slots: gl.tuple = ()
        for ahead in gl.static_range(STAGES):
            slots += (_slots(blocks, pool, start + ahead * step, length, BLOCK_ROWS, POOL_BLOCK, BITS),)
        gl.thread_barrier()  # otherwise ptxas would delay the loads above until just before their use
        for ahead in gl.static_range(STAGES - 1):
            _request(ring, ahead, values, scales, slots[ahead], start + ahead * step < length)
        coming = slots[STAGES - 1]
        query, query_scales = fold_floats(query)
        weight *= gl.convert_layout(query_scales, gl.SliceLayout(0, PRODUCTS))
        query = query if BITS == 8 else shuffle_channels(query)
        shared_query = gl.allocate_shared_memory(gl.float8e4nv, [HEADS, WIDTH], _SHARED, query)
        stage = 0
        for first in range(start, length, step):
            async_copy.wait_group(STAGES - 2)
            fence_async_shared()
            gl.thread_barrier()
            factors = ring[1].index(stage).load(gl.SliceLayout(1, PRODUCTS))
            if BITS == 8:
                keys, factors = codes.index(stage), factors.to(gl.float32, bitcast=True)
            else:
                words = codes.index(stage).load(_WORDS).reshape(KEYS, 4, 4)
            is_wanted = first + (STAGES - 1) * step < length
            _request(ring, gl.where(stage == 0, STAGES, stage) - 1, values, scales, coming, is_wanted)
            coming = _slots(blocks, pool, first + STAGES * step, length, BLOCK_ROWS, POOL_BLOCK, BITS)
            gl.thread_barrier()  # likewise
            if BITS == 4:
                keys, factors = _fold(words, factors, PRODUCTS)
            products = gl.zeros([KEYS, HEADS], gl.float32, PRODUCTS)
            products = warpgroup_mma(keys, shared_query.permute((1, 0)), products, use_acc=False)
            sums = sum_heads(products, weight, 1).reshape(KEYS)
            sums = gl.convert_layout(sums, gl.SliceLayout(1, PRODUCTS), assert_trivial=True) * factors
            columns = first + gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCTS))
            gl.store(scores + token * scores_stride + columns, sums, columns < length)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def _slots(
    blocks: gl.tensor,
    pool: gl.tensor,
    first: gl.tensor,
    length: gl.tensor,
    BLOCK_ROWS: gl.constexpr,
    POOL_BLOCK: gl.constexpr,
    BITS: gl.constexpr,
) -> gl.tuple:
    """A tile's slots, laid out to copy codes and to copy scales. Past the end, the last key repeats."""
    LAYOUTS: gl.constexpr = gl.SliceLayout(1, _FP8_COPY if BITS == 8 else _FP4_COPY), _SPREAD
    places: gl.tuple = ()
    for kind in gl.static_range(2):
        indices = gl.minimum(first + gl.arange(0, KEYS, LAYOUTS[kind]), length - 1).to(gl.uint32)
        if pool is not None:
            indices = gl.load(pool + indices // POOL_BLOCK).to(gl.uint32) * POOL_BLOCK + indices % POOL_BLOCK
        places += (gl.load(blocks + indices // BLOCK_ROWS).to(gl.uint32) * BLOCK_ROWS + indices % BLOCK_ROWS,)
    return places


@gluon.jit
def _request(
    ring: gl.tuple, stage: gl.tensor, values: gl.tensor, scales: gl.tensor, slots: gl.tuple, is_wanted: gl.tensor
) -> None:
    """Both formats have four bytes of scales to a key."""
    COUNT: gl.constexpr = ring[0].shape[2]
    if is_wanted:
        within = gl.arange(0, COUNT, gl.SliceLayout(0, slots[0].type.layout.parent))[None, :]
        codes = values.to(gl.pointer_type(ring[0].dtype)) + slots[0].to(gl.int64)[:, None] * COUNT + within
        async_copy.async_copy_global_to_shared(ring[0].index(stage), codes)
        words = scales.to(gl.pointer_type(gl.int32)) + slots[1].to(gl.int64)
        async_copy.async_copy_global_to_shared(ring[1].index(stage), words)
    async_copy.commit_group()


@gluon.jit
def _fold(words: gl.tensor, scales: gl.tensor, PRODUCTS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """FP4 keys [key, block, word] as a product's left operand, and their factors."""
    BLOCKS: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    scales = gl.convert_layout(scales, gl.SliceLayout(1, BLOCKS), assert_trivial=True)[:, None]
    keys, factors = fold_fp4(words, scales >> 8 * gl.arange(0, 4, gl.SliceLayout(0, BLOCKS))[None, :] & 0xFF)
    keys = gl.convert_layout(shuffle_channels(keys), gl.DotOperandLayout(0, PRODUCTS, 4), assert_trivial=True)
    return keys, gl.convert_layout(factors, gl.SliceLayout(1, PRODUCTS), assert_trivial=True)
