import pytest
import torch

from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.mhc import MhcWeights, Streams, split_projection
from baton.kernels.mhc.reference import STREAMS, enter_sublayer_torch, mix_streams_torch
from baton.kernels.mhc.triton_kernel import GATES, enter_sublayer_triton, mix_streams_triton
from tests.support.same_bits import assert_rows_independent

# Triton's interpreter multiplies bfloat16 matrices wrongly; float16 takes the same path through the kernel.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
RELEASED = [pytest.param(tokens, 5120, marks=pytest.mark.gpu) for tokens in (1, 64, 1000)]


def make_case(tokens, width, dtype, device, pending=True):
    torch.manual_seed(0)
    streams = Streams(
        torch.randn(tokens, STREAMS, width).to(device, dtype),
        torch.rand(tokens, GATES).to(device),
        torch.randn(tokens, width).to(device, dtype) if pending else None,
    )
    weights = MhcWeights(
        projection=split_projection(torch.randn(GATES, STREAMS * width).to(device) * (STREAMS * width) ** -0.5, dtype),
        bias=torch.randn(GATES).to(device),
        scales=torch.tensor([0.5, 1.0, 2.0], device=device),
        norm_gain=torch.rand(width).to(device, dtype),
        norm_eps=1e-20,
        gate_eps=1e-3,
        sinkhorn_rounds=3,  # far from converged, so that a lost round shows
    )
    return streams, weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(0, 64), (1, 160), (19, 288), (257, 288), *RELEASED])
def test_entering_a_sublayer_matches_the_reference(tokens, width, pending, dtype, device):
    streams, weights = make_case(tokens, width, dtype, device, pending)
    (x, _), entered = enter_sublayer_triton(streams, weights)
    assert entered.pending is None
    torch.testing.assert_close(entered.values, mix_streams_torch(streams)[0])
    # Going on from the kernel's own rounding holds the gates to float32's precision in every dtype.
    (expected_x, _), expected = enter_sublayer_torch(Streams(entered.values, streams.gates), weights)
    torch.testing.assert_close(entered.gates, expected.gates, atol=2e-5, rtol=0)
    torch.testing.assert_close(x, expected_x, atol=1e-5, rtol=3 * torch.finfo(dtype).eps)  # it is rounded twice


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "width"), [(3, 160), *(pytest.param(n, 4096, marks=pytest.mark.gpu) for n in (1, 300))]
)
def test_reading_through_its_own_gates_matches_the_reference(tokens, width, dtype, device):
    streams, weights = make_case(tokens, width, dtype, device)
    weights = weights._replace(reads_own_gates=True)
    (x, _), entered = enter_sublayer_triton(streams, weights)
    (expected_x, _), expected = enter_sublayer_torch(Streams(entered.values, streams.gates), weights)
    torch.testing.assert_close(entered.gates, expected.gates, atol=2e-5, rtol=0)
    torch.testing.assert_close(x, expected_x, atol=1e-4, rtol=3 * torch.finfo(dtype).eps)  # the gates' error reaches it


@pytest.mark.parametrize("reads_own_gates", [False, True])
def test_the_input_is_rounded_as_a_kernel_of_its_own_would(reads_own_gates, device):
    streams, weights = make_case(3, 160, torch.float16, device)
    x, _ = enter_sublayer_triton(streams, weights._replace(rounds_input=True, reads_own_gates=reads_own_gates))
    assert torch.equal(x.rounded.dequantised(), quantise_torch(x.values).dequantised())


def test_far_apart_logits_are_balanced_as_the_reference_does(device):
    streams, weights = make_case(4, 64, torch.float32, device)
    weights = weights._replace(scales=weights.scales * 20, gate_eps=1e-6, sinkhorn_rounds=20)
    gates, expected = (enter(streams, weights)[1].gates for enter in (enter_sublayer_triton, enter_sublayer_torch))
    torch.testing.assert_close(gates, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [3, 261])
def test_mixing_matches_the_reference(tokens, dtype, device):
    streams, _ = make_case(tokens, 96, dtype, device)
    values, read = mix_streams_triton(streams)
    torch.testing.assert_close(values, mix_streams_torch(streams)[0])
    torch.testing.assert_close(read, mix_streams_torch(Streams(values, streams.gates))[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_split_projection_keeps_sixteen_bits(dtype):
    matrix = torch.linspace(1, 9, 1000)
    torch.testing.assert_close(split_projection(matrix, dtype).float().sum(0), matrix, atol=0, rtol=2**-16)


@pytest.mark.parametrize("enter", [enter_sublayer_torch, enter_sublayer_triton])
def test_zero_rows_stay_finite(enter, device):
    streams, weights = make_case(2, 64, torch.float16, device)
    (x, _), entered = enter(Streams(streams.values * 0, streams.gates, streams.pending * 0), weights)
    assert not x.any()
    assert entered.gates.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "reads_own_gates"), [(5120, False), (4096, True), (256, False)])
def test_a_tokens_bits_do_not_depend_on_the_others(width, reads_own_gates, device):
    streams, weights = make_case(1000, width, torch.bfloat16, device)

    def enter(rows):
        own = Streams(*(part[rows].clone() for part in streams))
        x, entered = enter_sublayer_triton(own, weights._replace(reads_own_gates=reads_own_gates, rounds_input=True))
        return x.values, *x.rounded[:2], entered.values, entered.gates, *mix_streams_triton(own)

    assert_rows_independent(enter, 1000, [1, 17, 256, 257])
