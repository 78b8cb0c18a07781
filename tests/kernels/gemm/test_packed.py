"""Products with packed weights, against float64 arithmetic on the values that the codes and scales define."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.gemm.packed import PackedExperts, PackedStack, packed_linear, packed_moe
from baton.kernels.gemm.packed.layout import Quantized
from baton.kernels.moe.swiglu import Swiglu
from tests.support.matrices import E2M1, worst_row_error
from tests.support.same_bits import assert_rows_independent

KINDS = {  # code, group, whether scales are bytes
    "int4": ("int4", 128, False),
    "int4-by-row": ("int4", 0, False),
    "uint4": ("uint4", 32, False),
    "uint4-long-groups": ("uint4", 256, False),
    "mxfp4": ("e2m1", 32, True),
    "nvfp4": ("e2m1", 16, True),
    "e4m3": ("e4m3", 128, False),
    "e4m3-by-row": ("e4m3", 0, False),
}
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
# One rounding of each weight and one of the result, or the error of a float32 sum.
TOLERANCES = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


@pytest.fixture(params=["reference", "triton"])
def either_path(request, monkeypatch):
    monkeypatch.setattr("baton.kernels.dispatch.runs_triton", lambda tensor: request.param == "triton")


def normal(device, *shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def draw(kind, rows, depth, device, seed=0):
    """A matrix and its values. Scales have few enough bits for any of the dtypes."""
    (code, group, byte_scales), generator = KINDS[kind], torch.Generator().manual_seed(seed)

    def integers(end, *shape):
        return torch.randint(end, shape, generator=generator, dtype=torch.uint8)

    groups, codes = -(-depth // (group or depth)), integers(256 if code == "e4m3" else 16, rows, depth)
    scales = (1 + integers(8, rows, groups) / 8) * 2.0 ** -(integers(6, rows, groups) + 9.0)
    scales *= 1 if byte_scales else 1 - 2.0 * integers(2, rows, groups)
    zeros = integers(16, rows, groups) if code == "uint4" else torch.full((rows, groups), 8 * (code == "int4")).byte()
    factors = (0.5 + torch.rand(rows, generator=generator)) * (1 if code == "e4m3" else 30)
    if code == "e4m3":
        codes[codes % 128 == 127] = 0  # NaN
    values = {"e4m3": codes.view(torch.float8_e4m3fn), "e2m1": torch.tensor(E2M1)[codes.long() % 16]}.get(code, codes)
    of_column = torch.arange(depth) // (group or depth)
    values = (values.double() - zeros[:, of_column]) * scales[:, of_column] * factors[:, None]
    return Quantized(*(each.to(device) for each in (codes, scales, zeros, factors))), values.to(device)


def stack(kind, matrices, dtype, bias=None):
    code, _, byte_scales = KINDS[kind]
    return PackedStack.pack(len(matrices), matrices.__getitem__, code, dtype, byte_scales=byte_scales, bias=bias)


def draw_experts(kind, count, hidden, inner, dtype, device):
    """The packed experts, and a function that gives one's output."""
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    drawn = [[draw(kind, *shape, device, 3 * e + i) for i, shape in enumerate(shapes)] for e in range(count)]
    biases = [normal(device, count, rows, seed=seed) for seed, (rows, _) in enumerate(shapes)]
    joined = [Quantized(*map(torch.cat, zip(gate[0], up[0], strict=True))) for gate, up, _ in drawn]
    up = stack(kind, joined, dtype, torch.cat(biases[:2], 1)).gated(Swiglu(2.0, 1.702, 1.0))
    down = stack(kind, [each[2][0] for each in drawn], dtype, biases[2])

    def output(expert, x):
        gate, up = (drawn[expert][side][1] @ x.double() + biases[side][expert] for side in (0, 1))
        gate = gate.clamp(max=2)
        return drawn[expert][2][1] @ (gate * (1.702 * gate).sigmoid() * (up.clamp(-2, 2) + 1)) + biases[2][expert]

    return PackedExperts(up, down), output


def draw_routes(tokens, top_k, among, held, device):
    chosen = normal(device, tokens, among, seed=2).topk(top_k).indices.clamp(max=held).int()
    return chosen, normal(device, tokens, top_k, seed=3).abs() + 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_product_at_awkward_sizes(kind, dtype, device, either_path):
    (matrix, values), x = draw(kind, 75, 304, device), normal(device, 5, 304).to(dtype)
    assert worst_row_error(packed_linear(x, stack(kind, [matrix], dtype)), x.double() @ values.T) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize("kind", ["int4", "uint4", "mxfp4", "nvfp4", "e4m3"])
def test_each_weight_is_its_dequantised_value_rounded_once(kind, dtype, device, triton_path):
    matrix, values = draw(kind, 64, 160, device)
    packed = stack(kind, [matrix._replace(factors=torch.ones_like(matrix.factors))], dtype)
    expected = (values / matrix.factors[:, None]).float().to(dtype)
    assert torch.equal(packed_linear(torch.eye(160, dtype=dtype, device=device), packed).T, expected)


def test_splits_of_unequal_length_add_up_alike_together_and_in_turn(device, triton_path):
    (matrix, values), x = draw("e4m3", 40, 600, device), normal(device, 17, 600)
    packed = stack("e4m3", [matrix], torch.float32)
    assert packed.splits > 1
    in_turn = packed_linear(x, packed)
    assert worst_row_error(in_turn, x.double() @ values.T) < TOLERANCES[torch.float32]
    assert torch.equal(packed_linear(x[:16], packed), in_turn[:16])
    assert not packed.arrivals.any()


@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.float32, 3), *(pytest.param(torch.bfloat16, n, marks=pytest.mark.gpu) for n in (2, 3))]
)
def test_a_gated_matrix_applies_its_activation_to_the_sum_of_its_splits(dtype, tokens, device, triton_path):
    (matrix, values), x = draw("e4m3", 48, 512, device), normal(device, tokens, 512).to(dtype)
    packed = stack("e4m3", [matrix], dtype).gated(Swiglu())
    assert packed.splits > 1
    gate, up = (x.double() @ values.T).chunk(2, 1)
    assert worst_row_error(packed_linear(x, packed), gate * gate.sigmoid() * up) < TOLERANCES[dtype] * (
        1 if dtype == torch.float32 else 2
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "depth"),
    [("int4", 4096, 4096), ("nvfp4", 3001, 2880), ("e4m3-by-row", 3001, 1064), ("uint4", 13000, 1152)],
)
def test_a_rows_bits_do_not_depend_on_the_rows_around_it(kind, rows, depth, device):
    (matrix, values), x = draw(kind, rows, depth, device), normal(device, 1100, depth).bfloat16()
    packed = stack(kind, [matrix], torch.bfloat16)
    assert (packed.splits > 1) == (rows < 13000)
    whole = packed_linear(x, packed)
    assert worst_row_error(whole, x.double() @ values.T) < TOLERANCES[torch.bfloat16]
    for tokens in (1, 2, 3, 9, 17, 33, 64, 65, 257, 513):
        assert torch.equal(packed_linear(x[-tokens:], packed), whole[-tokens:]), tokens
    assert not packed.arrivals.any()


@pytest.mark.gpu
def test_nor_do_they_after_a_bias_and_a_gate(device):
    packed, x = (
        stack("int4", [draw("int4", 7168, 4096, device)[0]], torch.bfloat16),
        normal(device, 300, 4096).bfloat16(),
    )
    gated = replace(packed, bias=normal(device, 1, 7168)).gated(Swiglu())
    assert gated.splits > 1
    assert_rows_independent(lambda rows: packed_linear(x[rows], gated), len(x), [1, 2, 3, 17, 65])


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize(("kind", "tokens", "among"), [("mxfp4", 1, 4), ("mxfp4", 19, 3), ("uint4", 6, 4)])
def test_experts_with_biases_and_some_held_elsewhere(kind, tokens, among, dtype, device, either_path):
    experts, output = draw_experts(kind, 3, 160, 40, dtype, device)
    x, (chosen, weights) = normal(device, tokens, 160).to(dtype), draw_routes(tokens, among, among, 3, device)
    served = (chosen < 3).nonzero().tolist()
    assert served and (len(served) < chosen.numel()) == (among > 3)
    expected = torch.stack([output(chosen[token, rank], x[token]) * weights[token, rank] for token, rank in served])
    actual = packed_moe(x, chosen, weights, experts, among)[chosen < 3]
    assert worst_row_error(actual, expected) < 3 * TOLERANCES[dtype]


@pytest.mark.gpu
def test_a_tokens_experts_give_the_same_bits_in_any_step(device):
    experts, _ = draw_experts("mxfp4", 4, 704, 320, torch.bfloat16, device)
    x, (chosen, weights) = normal(device, 1100, 704).bfloat16(), draw_routes(1100, 2, 4, 4, device)
    whole = packed_moe(x, chosen, weights, experts)
    for tokens in (1, 2, 9, 17, 33, 65, 257):
        assert torch.equal(packed_moe(x[-tokens:], chosen[-tokens:], weights[-tokens:], experts), whole[-tokens:])
