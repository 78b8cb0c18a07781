import pytest
import torch

from baton.models.layers.head import project_logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("outputs", [0, 3])
def test_logits_keep_float32_precision(outputs, dtype, device):
    torch.manual_seed(0)
    hidden, weight = torch.randn(outputs, 64).to(device, dtype), torch.randn(5000, 64).to(device, dtype)
    expected = (hidden.double() @ weight.double().T).float()
    torch.testing.assert_close(project_logits(hidden, weight), expected, atol=2e-5, rtol=0)
