import pytest
import torch

from baton.kernels.norm.layer.reference import layer_norm_torch
from baton.kernels.norm.layer.triton_kernel import layer_norm_triton


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_strided_rows_equal_the_reference(device, dtype):
    torch.manual_seed(0)
    x = (3 + torch.randn(3, 400)).to(device, dtype)[:, 48:176]
    operands = x, *torch.randn(2, 128).to(device, dtype), 0.1
    torch.testing.assert_close(layer_norm_triton(*operands), layer_norm_torch(*operands))
