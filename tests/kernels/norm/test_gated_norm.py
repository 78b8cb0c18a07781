import pytest
import torch
import torch.nn.functional as F

from baton.kernels.norm.gated.reference import gated_norm_torch
from baton.kernels.norm.gated.triton_kernel import gated_norm_triton


@pytest.mark.parametrize("gated_norm", [gated_norm_torch, gated_norm_triton])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [F.silu, torch.sigmoid])
def test_matches_the_formula(device, gated_norm, dtype, activation):
    torch.manual_seed(0)
    x, weight = torch.randn(3, 11, 32).to(device, dtype), torch.randn(32, device=device)
    gate = torch.randn(3, 400).to(device, dtype)[:, 48:]
    expected = F.rms_norm(x.double(), (32,), weight.double(), 0.1).flatten(1) * activation(gate.double())
    torch.testing.assert_close(gated_norm(x, gate, weight, 0.1, activation is torch.sigmoid), expected.to(dtype))


@pytest.mark.parametrize("gated_norm", [gated_norm_torch, gated_norm_triton])
def test_without_a_weight_it_only_gates(device, gated_norm):
    torch.manual_seed(0)
    x, gate = torch.randn(2, 5, 160).to(device), torch.randn(2, 816).to(device)[:, 16:]
    torch.testing.assert_close(gated_norm(x, gate, None, 0.0, True), x.flatten(1) * gate.sigmoid())
