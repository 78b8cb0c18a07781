import pytest
import torch
from torch.nn import functional

from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.moe.routing import combine
from baton.kernels.norm.rms.reference import add_rms_norm_torch, rms_norm_torch
from baton.kernels.norm.rms.triton_kernel import add_rms_norm_triton, rms_norm_triton, rounded_rms_norm_triton

EPS = 1e-20
SHAPES = [(0, 64), (1, 576), (5, 5120)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def strided_rows(tokens, width, dtype, device):
    """Rows with NaN beside them, and so large that their squares overflow float16."""
    padded = torch.full((tokens, width + 24), torch.nan, dtype=dtype, device=device)
    padded[:, 8:-16] = 300 * torch.randn(tokens, width)
    return padded[:, 8:-16]


def expected_norm(x, weight):
    return functional.rms_norm(x.double(), weight.shape, weight.double(), EPS).to(x.dtype)


@pytest.mark.parametrize("run", [rms_norm_torch, rms_norm_triton])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_rms_norm(run, dtype, tokens, width, device):
    torch.manual_seed(0)
    x, weight = strided_rows(tokens, width, dtype, device), torch.randn(width).to(device, dtype)
    x[3:4] = 0
    torch.testing.assert_close(run(x, weight, EPS), expected_norm(x, weight))


def test_a_rounded_norm_equals_a_norm_that_is_then_rounded(device):
    x, weight = strided_rows(3, 576, torch.float16, device), torch.randn(576).to(device, torch.float16)
    normed, rounded = rounded_rms_norm_triton(x, weight, EPS)
    assert torch.equal(normed, rms_norm_triton(x, weight, EPS))
    assert torch.equal(rounded.dequantised(), quantise_torch(normed).dequantised())


@pytest.mark.parametrize("run", [add_rms_norm_torch, add_rms_norm_triton])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rms_norm_normalises_the_sum_that_it_returns(run, dtype, tokens, width, device):
    torch.manual_seed(0)
    x, residual = (strided_rows(tokens, width, dtype, device) for _ in range(2))
    weight = torch.randn(width).to(device, dtype)
    normed, total = run(x, residual, weight, EPS)
    torch.testing.assert_close(total, x + residual)
    torch.testing.assert_close(normed, expected_norm(total, weight))


@pytest.mark.parametrize("run", [add_rms_norm_torch, add_rms_norm_triton])
def test_terms_are_added_as_combine_adds_them(run, device):
    torch.manual_seed(0)
    terms, residual, weight = (torch.randn(*shape, 576).to(device, torch.float16) for shape in [(2, 9), (2,), ()])
    expected = run(combine(terms, None), residual, weight, EPS)
    torch.testing.assert_close(run(terms, residual, weight, EPS), expected, atol=0, rtol=0)
