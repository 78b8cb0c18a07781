"""How `hopper_stream` writes an item's outputs: in bfloat16, or rounded to E4M3 as `quantise` would round those."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton.kernels.attention.sparse.hopper_queries import load_turns, rotate
from baton.kernels.attention.sparse.hopper_tiles import ROTATED, ROW_FACTOR, TILE, WIDTH
from baton.kernels.gemm.activations.triton_kernel import row_scale

GROUP_HEADS = gl.constexpr(8)  # that share a scale
_PLAIN = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_BY_GROUP = gl.constexpr(gl.BlockedLayout([1, 16], [GROUP_HEADS.value, 4], [8, 1], [1, 0]))  # a warp holds a group


@gluon.jit
def load_pieces(tile: gl.shared_memory_descriptor, BY_GROUP: gl.constexpr) -> gl.tuple:
    pieces: gl.tuple = ()
    for start in gl.static_range(0, WIDTH, ROTATED):
        pieces += (tile.slice(start, ROTATED, 1).load(_BY_GROUP if BY_GROUP else _PLAIN),)
    return pieces


@gluon.jit
def finish_pieces(pieces: gl.tuple, rotary: gl.tensor, position: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """With a rotary table, the last piece is turned back from its position."""
    last = pieces[len(pieces) - 1]
    if SHAPE.has_full_tails:
        last *= gl.full([], 1 / ROW_FACTOR, gl.bfloat16)
    if rotary is not None:
        LAYOUT: gl.constexpr = last.type.layout
        last = rotate(last, load_turns(rotary, position, LAYOUT), -1.0)
    return pieces[: len(pieces) - 1] + (last,)  # noqa: RUF005, as Triton cannot unpack a tuple


@gluon.jit
def store_pieces(
    pieces: gl.tuple,
    outputs: gl.tensor,
    scales: gl.tensor,
    token: gl.tensor,
    first_head: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = pieces[0].type.layout
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))[:, None]
    targets = outputs + (token * HEADS + heads) * WIDTH + gl.arange(0, ROTATED, gl.SliceLayout(0, LAYOUT))[None, :]
    if scales is not None:
        scale, inverse = row_scale(_group_peaks(pieces))
        is_first = (heads < HEADS) & (heads % GROUP_HEADS == 0)
        gl.store(scales + token * (HEADS // GROUP_HEADS) + heads // GROUP_HEADS, scale, is_first)
    for index in gl.static_range(len(pieces)):
        piece = pieces[index]
        if scales is not None:  # a power of two scales exactly in bfloat16
            piece = (piece * inverse.to(gl.bfloat16)).to(gl.float32).to(gl.float8e4nv)
        gl.store(targets + index * ROTATED, piece, heads < HEADS)


@gluon.jit
def _group_peaks(pieces: gl.tuple) -> gl.tensor:
    """[heads, 1]: the largest magnitude in each head's group."""
    larger = pieces[0]  # in magnitude, two values an instruction; the sign is meaningless
    for index in gl.static_range(1, len(pieces)):
        larger = gl.inline_asm_elementwise(
            "max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [larger, pieces[index]], gl.bfloat16, True, 2
        )
    peaks = gl.max(gl.abs(larger.to(gl.float32)), 1).reshape(TILE // GROUP_HEADS, GROUP_HEADS)
    peaks, _ = gl.broadcast(gl.max(peaks, 1)[:, None], peaks)
    return gl.convert_layout(peaks.reshape(TILE), gl.SliceLayout(1, _BY_GROUP), assert_trivial=True)[:, None]
