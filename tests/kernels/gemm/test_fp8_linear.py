import pytest
import torch

from baton.errors import CheckpointError
from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.gemm.fp8.operands import MAX_FOLDED_SPAN
from baton.kernels.gemm.fp8.reference import fp8_linear_torch
from baton.kernels.gemm.fp8.triton_kernel import fp8_linear_triton
from baton.models.layers.linear import Linear, Part
from tests.support.matrices import StoredMatrices, worst_row_error

# The output's own rounding, and the 13 bits to which Hopper adds FP8 products.
REFERENCE_TOLERANCE = 6e-3


def load(source, parts, inputs, groups=1):
    return Linear(source, inputs, *map(Part, parts, parts.values()), groups=groups).product


def definition(stored, parts, x, groups):
    weights = torch.cat([stored.matrix(name) for name in parts]).chunk(groups)
    return torch.cat([part.double() @ weight.T for part, weight in zip(x.chunk(groups, 1), weights, strict=True)], 1)


@pytest.fixture(params=["dispatched", "triton"])
def either_path(request):
    if request.param == "triton":
        request.getfixturevalue("triton_path")


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("parts", "groups"), [({"a": 40, "b": 64}, 1), ({"a": 96}, 3)])
def test_layer_follows_the_format_on_a_column_slice(device, dtype, tolerance, parts, groups):
    stored = StoredMatrices(device)
    linear = load(stored.source(dtype), parts, 96, groups)
    x = torch.full((35, groups * 96 + 32), torch.nan, dtype=dtype, device=device)[:, 16:-16]
    x.copy_(stored.normal(*x.shape))
    out = linear(x)
    assert out.dtype == dtype
    assert worst_row_error(out, definition(stored, parts, x, groups)) < tolerance
    assert linear(x[:0]).shape == (0, sum(parts.values()))


RELEASED = [(1792, 5120, 1), (32768, 1280, 1), (8192, 4096, 8), (5120, 8192, 1)]
RELEASED += [(4096, 4096, 4), (1024, 4096, 1), (576, 5120, 1), (5120, 288, 1)]  # shares of two and eight ranks


@pytest.mark.parametrize(
    ("outputs", "depth", "groups", "counts"),
    [
        (96, 288, 1, [1, 17, 520]),
        (512, 256, 2, [3, 2100]),
        *(pytest.param(*shape, [1, 50, 200, 1000, 4100], marks=pytest.mark.gpu) for shape in RELEASED),
    ],
)
def test_kernels_match_their_reference(device, outputs, depth, groups, counts):
    stored = StoredMatrices(device)
    matrix = load(stored.source(torch.bfloat16), {"a": outputs}, depth, groups).matrix
    for tokens in counts:
        sizes = stored.normal(tokens, groups, 1).exp()
        x = quantise_torch((stored.normal(tokens, groups, depth) * sizes).flatten(1).bfloat16(), groups)
        assert worst_row_error(fp8_linear_triton(x, matrix), fp8_linear_torch(x, matrix)) < REFERENCE_TOLERANCE


def test_folding_the_widest_span_barely_moves_the_smallest_block(device):
    stored = StoredMatrices(device, span=MAX_FOLDED_SPAN)
    matrix = load(stored.source(torch.bfloat16), {"a": 64}, 128).matrix
    assert matrix.folded
    assert worst_row_error(matrix.dequantised[:, :32], stored.matrix("a")[:, :32]) < 2e-3


@pytest.mark.usefixtures("either_path")
def test_a_wider_span_is_reported_and_loses_nothing(device, caplog):
    stored = StoredMatrices(device, span=20)
    linear = load(stored.source(torch.bfloat16), {"wide": 64}, 64)
    x = stored.normal(4, 64).bfloat16()
    x[:, :32] *= 2**20  # the smallest weights matter as much as the largest
    assert "wide: scales span too wide a range" in caplog.text
    assert worst_row_error(linear(x), definition(stored, ["wide"], x, 1)) < 5e-3


def test_the_scale_of_an_empty_block_does_not_prevent_folding(device):
    stored = StoredMatrices(device, span=20)
    stored.read("a.weight", (32, 64), torch.float8_e4m3fn, std=64).view(torch.uint8)[:, :32] = 0
    matrix = load(stored.source(torch.bfloat16), {"a": 32}, 64).matrix
    assert matrix.folded
    assert torch.equal(matrix.dequantised.double(), stored.matrix("a"))


def test_a_width_that_splits_a_block_is_refused(device):
    with pytest.raises(CheckpointError, match=r"a\.weight has 48 columns"):
        load(StoredMatrices(device).source(torch.float32), {"a": 32}, 48)
