"""The Triton kernel and its launch."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import release_then_await


def layer_norm_triton(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    normed = x.new_empty(x.shape)
    _layer_norm_kernel[(len(x),)](
        x, x.stride(0), gain, bias, normed, eps, x.shape[1], num_warps=1, **dependent_launch.options(x.device)
    )
    return normed


@triton.jit
def _layer_norm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    gains, biases = tl.load(gain + columns).to(tl.float32), tl.load(bias + columns).to(tl.float32)
    release_then_await(USE_PDL)
    row = tl.load(x + token * x_stride + columns).to(tl.float32)
    row -= tl.sum(row) / WIDTH
    tl.store(normed + token * WIDTH + columns, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains + biases)
