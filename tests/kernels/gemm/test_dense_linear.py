import pytest
import torch
from torch.nn.functional import silu

from baton.kernels.gemm.dense import DenseMatrix
from baton.kernels.gemm.dense.reference import dense_linear_torch
from baton.kernels.gemm.dense.triton_kernel import dense_linear_triton
from baton.kernels.gemm.paired_rows import pair_rows
from tests.support.matrices import worst_row_error
from tests.support.same_bits import assert_rows_independent

both_forms = pytest.mark.parametrize("multiply", [dense_linear_torch, dense_linear_triton], ids=["torch", "triton"])
# outputs, depth, groups, gated, with a bias, float32
SMALL = [(80, 72, 1, False, True, False), (96, 200, 1, True, True, False), (99, 40, 3, False, False, True)]
RELEASED = [
    (6144, 4096, 1, False, True, False),
    (28672, 4096, 1, True, False, False),
    (4096, 14336, 1, False, False, False),
    (50257, 768, 1, False, False, True),
    (32, 5120, 1, False, False, False),
    (16 * 512, 192, 16, False, False, False),
    (1000, 588, 1, False, True, False),  # rows that are not aligned
]


def draw(device, dtype, tokens, outputs, depth, groups, gated, biased):
    """Inputs that lie within a wider tensor, the matrix, and a function for the exact result."""
    torch.manual_seed(0)
    x = torch.randn(tokens, groups, depth + 8, device=device).to(dtype)[..., :depth]
    values = (torch.randn(outputs, depth, device=device) * depth**-0.5).to(dtype)
    bias = torch.randn(outputs, device=device).to(dtype) * biased

    def definition():
        both = torch.einsum("tgk,gnk->tgn", x.double(), values.double().unflatten(0, (groups, -1))).flatten(1) + bias
        return silu(both[:, : outputs // 2]) * both[:, outputs // 2 :] if gated else both

    stored = (pair_rows(*each.chunk(2)) if gated else each for each in (values, bias))
    return x if groups > 1 else x[:, 0], DenseMatrix(next(stored), next(stored) if biased else None, gated), definition


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_shapes_follow_the_definition(device, multiply, dtype, tokens, shape):
    x, matrix, definition = draw(device, dtype, tokens, *shape[:5])
    out = multiply(x, matrix, shape[5])
    assert out.dtype == (torch.float32 if shape[5] else dtype)
    assert worst_row_error(out, definition()) < (2e-6 if out.dtype == torch.float32 else 1e-2)
    assert multiply(x[:0], matrix, shape[5]).shape == (0, out.shape[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_long_head_keeps_float32_precision_on_a_cpu(dtype):
    x, matrix, definition = draw("cpu", dtype, 3, 5000, 64, 1, False, False)
    assert worst_row_error(dense_linear_torch(x, matrix, True), definition()) < 2e-6


@pytest.mark.gpu
@pytest.mark.parametrize("shape", RELEASED, ids=str)
def test_released_shapes_are_right_and_give_a_row_the_same_bits_in_any_step(device, shape):
    x, matrix, definition = draw(device, torch.bfloat16, 4100, *shape[:5])
    assert worst_row_error(dense_linear_triton(x, matrix, shape[5]), definition()) < (1e-5 if shape[5] else 4e-3)
    assert_rows_independent(lambda rows: dense_linear_triton(x[rows], matrix, shape[5]), len(x))
