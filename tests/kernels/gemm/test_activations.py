import pytest
import torch

from baton.kernels.gemm.activations.reference import quantise_torch, swiglu_torch
from baton.kernels.gemm.activations.triton_kernel import quantise_triton, swiglu_triton


def assert_same_bytes(actual, expected):
    assert torch.equal(actual.scales, expected.scales)
    assert torch.equal(actual.values.view(torch.uint8), expected.values.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("groups", "width"), [(1, 5120), (3, 96)])
def test_quantiser_matches_its_reference_on_a_column_slice(device, dtype, groups, width):
    torch.manual_seed(0)
    wide = torch.full((5, groups * width + 64), torch.nan, dtype=dtype, device=device)
    x = wide[:, 32:-32]
    x.copy_(torch.randn(x.shape) * torch.tensor([0, 1e-3, 1, 1, 300])[:, None])
    x[2, 7] = 3000  # sends the rest of its row to subnormals
    assert_same_bytes(quantise_triton(x, groups), quantise_torch(x, groups))


def test_quantiser_rounds_every_bfloat16_in_range(device):
    sizes = torch.arange(0x3800, 0x43E1, dtype=torch.int16, device=device).view(torch.bfloat16)
    x = torch.stack([sizes, -sizes])
    rows = quantise_triton(x)
    assert sizes[-1] == 448
    assert rows.scales.flatten().tolist() == [1, 1]
    assert torch.equal(rows.values.view(torch.uint8), x.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("swiglu", [swiglu_torch, swiglu_triton])
def test_swiglu_caps_the_gate_from_above_and_the_other_half_on_both_sides(device, swiglu):
    both = torch.tensor([[5.0, -5.0, 1.0, -200.0, 1.0, 5.0, -5.0, 1.0]], device=device)
    expected = torch.nn.functional.silu(torch.tensor([[2.0, -5.0, 1.0, -200.0]])) * torch.tensor([1, 2, -2, 1])
    torch.testing.assert_close(swiglu(both, 2, rounded=False).values.cpu(), expected)
    assert_same_bytes(swiglu(both, 2, rounded=True), quantise_torch(expected.to(device)))
