"""The loop of `hopper`'s kernel for E4M3 weights that have a scale for each tile. A tile is one slab deep."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def sum_scaled_tiles(
    ring: gl.tuple, zeros: gl.tensor, scales: gl.tensor, turn: gl.tensor, SHAPE: gl.constexpr
) -> gl.tensor:
    """`scales` points to each row's first. Each slab's products are summed apart, then scaled and added in order."""
    x_rings, weight_ring, filled, drained = ring
    SLABS: gl.constexpr = SHAPE.slabs
    total, following = zeros, _load_scales(scales, 0, SHAPE)
    for step in range(SHAPE.steps):
        stage = (turn + step) % SHAPE.stages
        factors, following = following, _load_scales(scales, step + 1, SHAPE)
        mbarrier.wait(filled.index(stage), (turn + step) // SHAPE.stages & 1)
        parts: gl.tuple = ()
        for slab in gl.static_range(SLABS):
            left, right = weight_ring.index(stage * SLABS + slab), x_rings[0].index(stage * SLABS + slab)
            left = left._reinterpret(left.dtype, [SHAPE.channels, left.shape[1]], left.layout)
            parts += (hopper.warpgroup_mma(left, right.permute((1, 0)), zeros, use_acc=False, is_async=True),)
        done = hopper.warpgroup_mma_wait(0, parts)
        gl.thread_barrier()
        mbarrier.arrive(drained.index(stage))
        for slab in gl.static_range(SLABS):
            total = gl.fma(done[slab] if SLABS > 1 else done, factors[slab][:, None], total)
    return total


@gluon.jit
def _load_scales(scales: gl.tensor, step: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Of a stage's slabs. Those past the matrix's end are zeros, and get its last scale."""
    SLABS: gl.constexpr = SHAPE.slabs
    loaded: gl.tuple = ()
    for slab in gl.static_range(SLABS):
        loaded += (gl.load(scales + gl.minimum(step * SLABS + slab, SHAPE.depth_slabs - 1)),)
    return loaded
