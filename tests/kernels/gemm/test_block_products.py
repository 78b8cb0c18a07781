import pytest
import torch
from torch.nn.functional import silu

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.gemm.block_fp8 import BlockStack, block_linear, block_moe
from tests.support.same_bits import assert_rows_independent

LIMIT = 1.5


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def random_stack(count, rows, columns, scale_rows, device):
    values = torch.randn(count, rows, columns, device=device)
    scales = (0.2 + torch.rand(count, -(-rows // scale_rows), -(-columns // 128), device=device)) * columns**-0.5
    return BlockStack(values.to(torch.float8_e4m3fn), scales, scale_rows)


def rounded(x):
    return Rows.unrounded(x) if x.dtype == torch.float32 else quantise_torch(x, 1)


def worst_row_error(actual, expected):
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize(
    ("dtype", "tokens", "rows", "columns", "scale_rows"),
    [
        (torch.float32, 3, 160, 256, 128),
        (torch.float16, 3, 160, 96, 64),
        (torch.float16, 70, 160, 256, 128),
        *(on_gpu(torch.bfloat16, tokens, 2240, 7168, 128) for tokens in (1, 64, 1000)),
        on_gpu(torch.bfloat16, 5, 200, 640, 64),
    ],
)
def test_a_linear_is_the_product_of_its_rounded_operands(device, triton_path, dtype, tokens, rows, columns, scale_rows):
    torch.manual_seed(0)
    x, matrix = (
        torch.randn(tokens, columns).to(device, dtype),
        random_stack(1, rows, columns, scale_rows, device),
    )
    bound = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    assert worst_row_error(block_linear(rounded(x), matrix), rounded(x).dequantised() @ matrix.dequantised(0).T) < bound


@pytest.mark.parametrize(
    ("dtype", "tokens", "hidden", "inner", "scale_rows", "bound"),
    [
        (torch.float32, 1, 128, 64, 64, 1e-5),
        # A value between the two products may round the other way.
        (torch.float16, 2, 128, 256, 128, 0.02),
        *(on_gpu(torch.bfloat16, tokens, 7168, 2048, 128, 0.02) for tokens in (1, 32, 64, 1000)),
    ],
)
def test_experts_follow_their_definition(device, request, dtype, tokens, hidden, inner, scale_rows, bound):
    torch.manual_seed(0)
    shapes = (2 * inner, hidden), (hidden, inner)
    up, down = (random_stack(5, *shape, scale_rows, device) for shape in shapes)
    x, (weights, chosen) = torch.randn(tokens, hidden).to(device, dtype), torch.rand(tokens, 5, device=device).topk(2)

    def operand(rows):
        return rows if dtype == torch.float32 else quantise_torch(rows, 1).dequantised()

    def expert(index):
        gate, linear = (operand(x) @ up.dequantised(index).T).to(dtype).float().chunk(2, 1)
        return operand(silu(gate.clamp(max=LIMIT)) * linear.clamp(-LIMIT, LIMIT)) @ down.dequantised(index).T

    expected = torch.stack([expert(index) for index in range(5)], 1).take_along_dim(chosen[..., None], 1)
    operands = rounded(x), chosen.int(), weights, up, down, LIMIT
    assert worst_row_error(block_moe(*operands), expected * weights[..., None]) < bound
    request.getfixturevalue("triton_path")
    assert worst_row_error(block_moe(*operands), expected * weights[..., None]) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("scale_rows", [128, 64])
def test_a_tokens_bits_do_not_depend_on_the_others(scale_rows, device):
    torch.manual_seed(0)
    x = torch.randn(2100, 7168, device=device).bfloat16()
    matrix, up, down = (
        random_stack(*shape, scale_rows, device) for shape in ((1, 2240, 7168), (16, 4096, 7168), (16, 7168, 2048))
    )
    weights, chosen = torch.rand(2100, 16, device=device).topk(8)

    def multiply(rows):
        some = rounded(x[rows])
        return block_linear(some, matrix), block_moe(some, chosen[rows].int(), weights[rows], up, down, LIMIT)

    assert_rows_independent(multiply, len(x))
