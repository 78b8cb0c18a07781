import pytest
import torch

from baton.kernels.gemm.gated_silu.reference import gated_silu_torch
from baton.kernels.gemm.gated_silu.triton_kernel import gated_silu_triton


@pytest.mark.parametrize("gated_silu", [gated_silu_torch, gated_silu_triton])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [7, 1536])
@pytest.mark.filterwarnings("ignore:overflow")
def test_matches_the_formula(device, gated_silu, dtype, width):
    gate_up = torch.randn(3, 2 * width, generator=torch.Generator().manual_seed(0)) * 3
    gate_up[0, :2] = torch.tensor([-200, 200])
    gate_up = gate_up.to(device, dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    torch.testing.assert_close(gated_silu(gate_up), (gate / (1 + (-gate).exp()) * up).to(dtype))
