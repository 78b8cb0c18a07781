"""What the Hopper kernels of paged attention share: a ring of tiles.

The keys of a program's tile i are the ring's entry 2i, and its values are entry 2i + 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_THREADS = gl.constexpr(128)  # of a warp group


@gluon.jit
def allocate_ring(DTYPE: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, SHAPE.keys, SHAPE.head_dim], SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=_THREADS)
        mbarrier.init(drained.index(stage), count=READERS)
    return tiles, filled, drained


@gluon.jit
def tile_slots(
    blocks: gl.tensor, first: gl.tensor, start: gl.tensor, stop: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """Places outside [start, stop) repeat its ends, so unwritten or expired memory is never read."""
    places = first + gl.arange(0, SHAPE.keys, gl.SliceLayout(1, COPIES))
    places = gl.minimum(gl.maximum(places, start), stop - 1).to(gl.uint32)
    return gl.load(blocks + places // SHAPE.block_tokens) * SHAPE.block_tokens + places % SHAPE.block_tokens


@gluon.jit
def request_tile(ring: gl.tuple, cache: gl.tuple, slots: gl.tensor, tile: gl.tensor, SHAPE: gl.constexpr) -> None:
    tiles, filled, drained = ring
    STAGES: gl.constexpr = tiles.shape[0]
    offsets = slots.to(gl.int64)[:, None] * (SHAPE.kv_heads * SHAPE.head_dim)
    offsets += gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, COPIES))[None, :]
    for kind in gl.static_range(2):
        turn = 2 * tile + kind
        mbarrier.wait(drained.index(turn % STAGES), (turn // STAGES & 1) ^ 1)
        async_copy.async_copy_global_to_shared(tiles.index(turn % STAGES), cache[kind] + offsets)
        async_copy.mbarrier_arrive(filled.index(turn % STAGES), increment_count=False)


@gluon.jit
def take(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES & 1)
    hopper.fence_async_shared()
    return ring[0].index(turn % STAGES)


@gluon.jit
def release(ring: gl.tuple, first_turn: gl.tensor, TURNS: gl.constexpr) -> None:
    gl.thread_barrier()
    for later in gl.static_range(TURNS):
        mbarrier.arrive(ring[2].index((first_turn + later) % ring[0].shape[0]))
