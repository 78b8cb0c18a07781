"""The linear layer on checkpoints that mix formats, against plain arithmetic on the stored tensors."""

import pytest
import torch
from safetensors.torch import save_file

from baton.config.schema import ModelConfig
from baton.models.base import ModelSource
from baton.models.layers.linear import Linear, Part
from baton.models.loading.weights import Checkpoint

INPUTS = 256
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def stored(tmp_path, device):
    """A source of three matrices of 256 rows, and each one's values. `b` is left unquantised."""
    draw, tensors, matrices = torch.Generator().manual_seed(0), {}, {}
    for name in "abc":
        tensors[f"{name}.bias"] = torch.randn(256, generator=draw)
        tensors[f"{name}.weight"] = matrices[name] = torch.randn(256, INPUTS, generator=draw)
        if name != "b":
            values, scales = matrices[name].to(torch.float8_e4m3fn), torch.rand(2, 2, generator=draw) + 0.5
            tensors |= {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}
            matrices[name] = values.float() * torch.kron(scales, torch.ones(128, 128))
    save_file(tensors, tmp_path / "model.safetensors")
    source = ModelSource(
        tmp_path, FP8, Checkpoint(tmp_path, device, lambda _: None), ModelConfig(), device, torch.float32
    )
    return source, {name: (matrix.to(device), tensors[f"{name}.bias"].to(device)) for name, matrix in matrices.items()}


@pytest.mark.parametrize("names", ["ac", "abc"])
@pytest.mark.parametrize("columns", [range(128), range(128, 256), range(80, 208)])
@pytest.mark.parametrize("rows", [range(96, 160), range(120, 136)])
def test_a_shard_of_joined_matrices(stored, device, triton_path, names, columns, rows):
    source, matrices = stored
    linear = Linear(source, INPUTS, *(Part(name, 256, rows) for name in names), columns=columns, bias=True)
    x = torch.randn(3, len(columns), generator=torch.Generator().manual_seed(1)).to(device)
    terms = [
        x @ matrix[rows][:, columns].T + bias[rows] * (columns.start == 0) for matrix, bias in map(matrices.get, names)
    ]
    torch.testing.assert_close(linear(x), torch.cat(terms, 1), atol=1e-4, rtol=1e-5)
