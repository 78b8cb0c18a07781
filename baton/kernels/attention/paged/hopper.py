"""The prefill kernel in Gluon, for Hopper GPUs and 16-bit heads of width 128 or 256.

One warp group gathers tiles of keys and of values into a ring. Two more each own 64 rows, and one works out a
softmax while the other's products run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from baton.kernels.attention.paged.triton_kernel import PER_STEP, locate_tile
from baton.kernels.dependent_launch import await_inputs

ROWS = gl.constexpr(128)
TILINGS = {128: (128, 6), 256: (64, 4)}  # by head width: keys to a tile, and tiles in the ring
_HALF = gl.constexpr(64)
_THREADS = gl.constexpr(128)  # of a warp group
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit(do_not_specialize=[*PER_STEP, "sequence_count", "split_queries"])
def pipelined_prefill_kernel(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    table_stride: gl.tensor,
    table_rows: gl.tensor,
    positions: gl.tensor,
    query_starts: gl.tensor,
    out: gl.tensor,
    sequence_count: gl.tensor,
    split_queries: gl.tensor,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BLOCK_TOKENS: gl.constexpr,
    KEYS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    await_inputs(True)
    kv_head, first_token, query_count, first_pair = locate_tile(query_starts, sequence_count, KV_HEADS, GROUP, ROWS)
    if (query_count <= split_queries) | (first_pair >= query_count * GROUP):
        return
    first_position = gl.load(positions + first_token)
    blocks = block_table + gl.load(table_rows + first_token).to(gl.int64) * table_stride
    stop = first_position + gl.minimum((first_pair + ROWS - 1) // GROUP + 1, query_count)

    dtype: gl.constexpr = queries.dtype.element_ty
    held = gl.allocate_shared_memory(dtype, [2, _HALF, HEAD_DIM], _SHARED)
    tiles = gl.allocate_shared_memory(dtype, [STAGES, KEYS, HEAD_DIM], _SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=_THREADS)
        mbarrier.init(drained.index(stage), count=2)
    ring = (tiles, filled, drained)
    first_head = (first_token.to(gl.int64) * KV_HEADS + kv_head) * (GROUP * HEAD_DIM)
    work = (queries + first_head, out + first_head, first_pair, query_count, first_position, stop)
    cache = (keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, blocks)
    gl.warp_specialize(
        [
            (_attend, (ring, held, work, 0, SCALE, KV_HEADS, GROUP)),
            (_attend, (ring, held, work, 1, SCALE, KV_HEADS, GROUP)),
            (_gather, (ring, cache, stop, KV_HEADS, BLOCK_TOKENS)),
        ],
        [4, 4],
        [216, 72],
    )


@gluon.jit
def _gather(
    ring: gl.tuple, cache: gl.tuple, stop: gl.tensor, KV_HEADS: gl.constexpr, BLOCK_TOKENS: gl.constexpr
) -> None:
    """The producer warp group. Tile i's keys are the ring's entry 2i, and its values entry 2i + 1."""
    tiles, filled, drained = ring
    STAGES: gl.constexpr = tiles.shape[0]
    KEYS: gl.constexpr = tiles.shape[1]
    HEAD_DIM: gl.constexpr = tiles.shape[2]
    lanes = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPIES))[None, :]
    for tile in range(gl.cdiv(stop, KEYS)):
        # Places past the end repeat the last one, so unwritten memory is never read.
        places = gl.minimum(tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, _COPIES)), stop - 1).to(gl.uint32)
        slots = gl.load(cache[2] + places // BLOCK_TOKENS) * BLOCK_TOKENS + places % BLOCK_TOKENS
        offsets = slots.to(gl.int64)[:, None] * (KV_HEADS * HEAD_DIM) + lanes
        for kind in gl.static_range(2):
            turn = 2 * tile + kind
            mbarrier.wait(drained.index(turn % STAGES), (turn // STAGES & 1) ^ 1)
            async_copy.async_copy_global_to_shared(tiles.index(turn % STAGES), cache[kind] + offsets)
            async_copy.mbarrier_arrive(filled.index(turn % STAGES), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _take(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES & 1)
    hopper.fence_async_shared()
    return ring[0].index(turn % STAGES)


@gluon.jit
def _release(ring: gl.tuple, first_turn: gl.tensor, TURNS: gl.constexpr) -> None:
    gl.thread_barrier()
    for later in gl.static_range(TURNS):
        mbarrier.arrive(ring[2].index((first_turn + later) % ring[0].shape[0]))


@gluon.jit
def _attend(
    ring: gl.tuple,
    held: gl.shared_memory_descriptor,
    work: gl.tuple,
    SIDE: gl.constexpr,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    queries, out, first_pair, query_count, first_position, stop = work
    KEYS: gl.constexpr = ring[0].shape[1]
    HEAD_DIM: gl.constexpr = ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    first_pair += SIDE * _HALF
    q = held.index(SIDE)
    offsets, real = _row_offsets(first_pair, query_count, KV_HEADS, GROUP, HEAD_DIM)
    q.store(gl.load(queries + offsets, real, 0.0))
    hopper.fence_async_shared()
    gl.thread_barrier()

    own = first_position + (first_pair + gl.arange(0, _HALF, gl.SliceLayout(1, SCORES))) // GROUP
    peak = gl.full([_HALF], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    scores = hopper.warpgroup_mma_wait(0, (_start_scores(ring, q, gl.to_tensor(0), SCORES),))
    _release(ring, gl.to_tensor(0), 1)
    weights, peak, _ = _softmax(scores, peak, own, SCALE)
    mixed = gl.zeros([_HALF, HEAD_DIM], gl.float32, MIXED)
    state = (mixed, _as_operand(weights, q.dtype, MIXED), peak, gl.sum(weights, 1))
    count = gl.cdiv(stop, KEYS)
    # Tiles below this need no causal mask.
    edge = gl.maximum(gl.minimum((first_position + first_pair // GROUP) // KEYS, count), 1)
    for tile in range(1, edge):
        state = _advance(ring, q, state, tile, None, SCALE, SCORES)
    for tile in range(edge, count):
        state = _advance(ring, q, state, tile, own - tile * KEYS, SCALE, SCORES)
    mixed = hopper.warpgroup_mma(state[1], _take(ring, 2 * count - 1), state[0])

    mixed *= gl.convert_layout(1 / state[3], gl.SliceLayout(1, MIXED), assert_trivial=True)[:, None]
    q.store(mixed.to(q.dtype))
    gl.thread_barrier()
    offsets, real = _row_offsets(first_pair, query_count, KV_HEADS, GROUP, HEAD_DIM)
    gl.store(out + offsets, q.load(_COPIES), real)


@gluon.jit
def _row_offsets(
    first_pair: gl.tensor, query_count: gl.tensor, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, HEAD_DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    pairs = first_pair + gl.arange(0, _HALF, gl.SliceLayout(1, _COPIES))[:, None]
    heads = (pairs // GROUP).to(gl.int64) * (KV_HEADS * GROUP) + pairs % GROUP
    return heads * HEAD_DIM + gl.arange(0, HEAD_DIM, gl.SliceLayout(0, _COPIES))[None, :], pairs < query_count * GROUP


@gluon.jit
def _start_scores(ring: gl.tuple, q: gl.shared_memory_descriptor, tile: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    keys = _take(ring, 2 * tile)
    zeros = gl.full([_HALF, keys.shape[0]], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _advance(
    ring: gl.tuple,
    q: gl.shared_memory_descriptor,
    state: gl.tuple,
    tile: gl.tensor,
    last_visible: gl.tensor,
    SCALE: gl.constexpr,
    SCORES: gl.constexpr,
) -> gl.tuple:
    """Weigh one tile's keys, and add the values of the tile before."""
    mixed, earlier, peak, total = state
    MIXED: gl.constexpr = mixed.type.layout
    values = _take(ring, 2 * tile - 1)
    scores = _start_scores(ring, q, tile, SCORES)
    pending = hopper.warpgroup_mma(earlier, values, mixed, is_async=True)
    ready, mixed, _ = hopper.warpgroup_mma_wait(0, (scores, pending, earlier))
    _release(ring, 2 * tile - 1, 2)
    weights, peak, decay = _softmax(ready, peak, last_visible, SCALE)
    total = total * decay + gl.sum(weights, 1)
    mixed *= gl.convert_layout(decay, gl.SliceLayout(1, MIXED), assert_trivial=True)[:, None]
    return mixed, _as_operand(weights, q.dtype, MIXED), peak, total


@gluon.jit
def _softmax(
    scores: gl.tensor, peak: gl.tensor, last_visible: gl.tensor, SCALE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A tile's weights, the new peak, and the factor for what was summed under the old one."""
    if last_visible is not None:
        places = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(places[None, :] <= last_visible[:, None], scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
    return gl.exp2(scores * SCALE - new_peak[:, None]), new_peak, gl.exp2(peak - new_peak)


@gluon.jit
def _as_operand(weights: gl.tensor, DTYPE: gl.constexpr, MIXED: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, MIXED, 2), assert_trivial=True)
