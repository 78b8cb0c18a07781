"""The scores and softmax of one warp group's rows in `hopper_prefill`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from baton.kernels.attention.paged.hopper_tiles import take
from baton.kernels.exact_sum import from_fixed_point, to_fixed_point

GROUP_ROWS = gl.constexpr(64)  # (token, head) pairs


@gluon.jit
def start_scores(ring: gl.tuple, q: gl.shared_memory_descriptor, tile: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    keys = take(ring, 2 * tile)
    zeros = gl.full([GROUP_ROWS, keys.shape[0]], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def softmax(
    scores: gl.tensor, peak: gl.tensor, total: gl.tensor, last_visible: gl.tensor, SHAPE: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """As in `segments.absorb`: a tile's weights, the new peak and total, and the factor for the values so far."""
    if last_visible is not None:
        places = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        seen = places <= last_visible[:, None]
        if SHAPE.window:
            seen &= places > (last_visible - SHAPE.window)[:, None]
        scores = gl.where(seen, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * SHAPE.scale)
    weights, decay = gl.exp2(gl.fma(scores, SHAPE.scale, -new_peak[:, None])), gl.exp2(peak - new_peak)
    return weights, new_peak, gl.fma(total, decay, from_fixed_point(gl.sum(to_fixed_point(weights), 1))), decay


@gluon.jit
def by_row(factors: gl.tensor, MIXED: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, MIXED), assert_trivial=True)[:, None]


@gluon.jit
def as_operand(weights: gl.tensor, DTYPE: gl.constexpr, MIXED: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, MIXED, 2), assert_trivial=True)
