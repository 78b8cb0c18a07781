"""How a warp group of the Hopper kernels fetches, normalises and rotates 64 heads of a token's query."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from baton.kernels.attention.sparse.hopper_tiles import LOGITS, PER_HEAD, ROTATED, ROW_FACTOR, TILE, WIDTH

COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def request_query(
    query: gl.shared_memory_descriptor, queries: gl.tensor, token: gl.tensor, first_head: gl.tensor, HEADS: gl.constexpr
) -> None:
    """Missing heads become zeros."""
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, COPY))[:, None]
    pointers = queries + token * (HEADS * WIDTH) + heads * WIDTH
    pointers += gl.arange(0, WIDTH, gl.SliceLayout(0, COPY))[None, :]
    async_copy.async_copy_global_to_shared(query, pointers, heads < HEADS if HEADS % TILE else None)
    async_copy.commit_group()


@gluon.jit
def load_apart(apart: gl.tuple, token: gl.tensor, heads: gl.tensor, HEADS: gl.constexpr) -> gl.tensor:
    """Latent attention's channels to rotate. `apart` is their tensor, and its strides for a token and for a head."""
    channels = gl.arange(0, ROTATED, gl.SliceLayout(0, LOGITS))[None, :]
    return gl.load(apart[0] + token * apart[1] + heads[:, None] * apart[2] + channels, heads[:, None] < HEADS, 0.0)


@gluon.jit
def logit_scales(query: gl.shared_memory_descriptor, scale: gl.tensor, query_eps: gl.tensor) -> gl.tensor:
    scales = gl.full([TILE], ROW_FACTOR, gl.float32, PER_HEAD) * scale
    if query_eps is not None:
        scales *= gl.rsqrt(_sums_of_squares(query) / WIDTH + query_eps)
    return scales


@gluon.jit
def _sums_of_squares(query: gl.shared_memory_descriptor) -> gl.tensor:
    """Summed as a product with ones, which takes a quarter of the instructions."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    sums = gl.zeros([TILE, 8], gl.float32, SUMS)
    ones = gl.full([TILE, 8], 1, gl.bfloat16, gl.DotOperandLayout(1, SUMS, 2))
    for start in gl.static_range(0, WIDTH, TILE):
        run = query.slice(start, TILE, 1).load(gl.DotOperandLayout(0, SUMS, 2))
        sums += hopper.mma_v2(run * run, ones, gl.zeros_like(sums))
    return gl.convert_layout(gl.max(sums, 1), PER_HEAD, assert_trivial=True)


@gluon.jit
def load_turns(rotary: gl.tensor, position: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.load(rotary + position.to(gl.int64) * ROTATED + gl.arange(0, ROTATED, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def rotate(run: gl.tensor, turns: gl.tensor, DIRECTION: gl.constexpr) -> gl.tensor:
    """`turns` has a cosine and a sine for each pair of channels."""
    HEADS: gl.constexpr = run.shape[0]
    PAIRS: gl.constexpr = run.shape[1] // 2
    turns, wide = gl.broadcast(turns, run.to(gl.float32))
    cos, sin = turns.reshape(HEADS, PAIRS, 2).split()
    first, second = wide.reshape(HEADS, PAIRS, 2).split()
    sin *= DIRECTION
    rotated = gl.join(first * cos - second * sin, first * sin + second * cos).reshape(HEADS, 2 * PAIRS)
    return gl.convert_layout(rotated.to(gl.bfloat16), run.type.layout, assert_trivial=True)
