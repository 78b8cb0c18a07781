"""Loads a run of channels of 64 listed rows into a warp group's registers, and unpacks it.

A thread takes *segments* of 16 channels, which lie within one block of every format.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from baton.kernels.attention.sparse.hopper_tiles import ROW_FACTOR, TILE, WIDTH, row_words, scale_words
from baton.kernels.attention.sparse.hopper_unpack import fp4_factors, fp8_factors, unpack_fp4, unpack_fp8


@gluon.constexpr_function
def _by_segment(channels: int, adjacent: int) -> gl.DistributedLinearLayout:
    """[row, segment, element]. Eight threads take four segments of two rows, so their stores meet in no bank."""
    segments = [[0, 1 << bit, 0] for bit in range((channels // 16).bit_length() - 1)]
    rows = [[1 << bit, 0, 0] for bit in range(6)]
    bases = segments[:2] + rows[:1] + segments[2:] + rows[1:]
    within = [[0, 0, 1 << bit] for bit in range(adjacent.bit_length() - 1)]
    return gl.DistributedLinearLayout(within + bases[7:], bases[:5], bases[5:7], [], [64, channels // 16, adjacent])


@gluon.constexpr_function
def per_row(channels: int) -> gl.SliceLayout:
    return gl.SliceLayout(1, gl.SliceLayout(2, _by_segment(channels, 1)))


@gluon.jit
def _place(slots: gl.tensor, first: gl.tensor, CHANNELS: gl.constexpr, ADJACENT: gl.constexpr) -> gl.tuple:
    """As [row, segment, element]: slots, each segment's first channel, and the elements' numbers."""
    LAYOUT: gl.constexpr = _by_segment(CHANNELS, ADJACENT)
    slots = gl.convert_layout(slots, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)), assert_trivial=True)
    segments = gl.arange(0, CHANNELS // 16, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    within = gl.arange(0, ADJACENT, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return slots[:, None][:, :, None], first // 16 + segments, within


@gluon.jit
def load_run(
    source: gl.tuple,
    slots: gl.tensor,
    first: gl.tensor,
    CHANNELS: gl.constexpr,
    CODEC: gl.constexpr,
    MAY_HAVE_TAIL: gl.constexpr,
) -> gl.tuple:
    """Codes and scales, and then the second halves of any segments in a bfloat16 tail. Absent rows are zeros."""
    WORDS: gl.constexpr = CODEC[0] // 2
    CODED: gl.constexpr = (WIDTH - CODEC[4]) // 16
    slots, segments, within = _place(slots, first, CHANNELS, WORDS)
    held, starts = slots >= 0, slots.to(gl.uint32).to(gl.int64)
    words = source[0].to(gl.pointer_type(gl.int32)) + starts * row_words(CODEC) + segments * WORDS + within
    halves: gl.tuple = ()
    if MAY_HAVE_TAIL and CODEC[4]:
        words += gl.maximum(segments - CODED, 0) * WORDS
        halves = (gl.load(words + WORDS, held & (segments >= CODED), 0),)
    blocks = segments // (CODEC[1] // 16)
    if CODEC[3]:
        scales = gl.load(source[1].to(gl.pointer_type(gl.int32)) + starts * scale_words(CODEC) + blocks, held, 0)
    else:
        scales = gl.load(source[1] + starts * (4 * scale_words(CODEC)) + blocks, held, 0)
    return (gl.load(words, held, 0), scales) + halves  # noqa: RUF005, as Triton has no starred expressions


@gluon.jit
def unpack_run(packed: gl.tuple, first: gl.tensor, CODEC: gl.constexpr) -> gl.tensor:
    CHANNELS: gl.constexpr = packed[0].shape[1] * 16
    codes, scales = packed[0], packed[1].to(gl.int32)
    if CODEC[0] == 4:
        run = unpack_fp4(codes, fp4_factors(scales, CODEC)).reshape(TILE, CHANNELS)
    else:
        run = unpack_fp8(codes, fp8_factors(scales >> 23 & 0xFF if CODEC[3] else scales)).reshape(TILE, CHANNELS)
    if len(packed) == 3:
        words = gl.join(codes, packed[2]).permute(0, 1, 3, 2)
        tail = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(gl.bfloat16, bitcast=True)
        tail = gl.convert_layout(tail.reshape(TILE, CHANNELS), run.type.layout, assert_trivial=True)
        channels = first + gl.arange(0, CHANNELS, gl.SliceLayout(0, run.type.layout))[None, :]
        run = gl.where(channels // 16 >= (WIDTH - CODEC[4]) // 16, tail * gl.full([], 1 / ROW_FACTOR, gl.bfloat16), run)
    return run
