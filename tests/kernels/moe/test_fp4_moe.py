from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.gemm.activations.triton_kernel import quantise_triton
from baton.kernels.moe.fp4.reference import fp4_moe_torch
from baton.kernels.moe.fp4.triton_kernel import fp4_moe_triton
from baton.kernels.moe.fp4.weights import MAX_FOLDED_SPAN
from tests.support.matrices import StoredMatrices, fp4_experts, v41_moe, worst_row_error

LIMIT, SCALING = 1.0, 1.5
REFERENCE_TOLERANCE = 8e-3  # Hopper adds FP8 products to 13 bits
FOLDINGS = [("up",), ("down",), ("up", "down")]


def load(stored, dtype, hidden=160, intermediate=96, experts=5, top_k=2):
    return v41_moe(stored.source(dtype), hidden, intermediate, experts, top_k, SCALING, LIMIT)


def definition(stored, x, top_k=2):
    def expert(name, token):
        gate, up = stored.matrix(f"{name}.w1") @ token, stored.matrix(f"{name}.w3") @ token
        return stored.matrix(f"{name}.w2") @ (torch.nn.functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT))

    rows = []
    for token in x.double():
        scores = (stored.tensors["ffn.gate.weight"].double() @ token).exp().log1p().sqrt()
        best = (scores + stored.tensors["ffn.gate.bias"]).topk(top_k).indices.tolist()
        routed = sum(scores[index] * expert(f"ffn.experts.{index}", token) for index in best)
        rows.append(SCALING * routed / scores[best].sum() + expert("ffn.shared_experts", token))
    return torch.stack(rows)


@pytest.mark.parametrize("path", ["dispatched", "triton"])
@pytest.mark.parametrize(
    ("dtype", "span", "tolerance"), [(torch.float32, 3, 2e-6), (torch.bfloat16, 3, 0.09), (torch.bfloat16, 20, 0.015)]
)
def test_layer_follows_the_definition(device, request, caplog, path, dtype, span, tolerance):
    if path == "triton":
        request.getfixturevalue("triton_path")
    stored = StoredMatrices(device, span)
    moe = load(stored, dtype)
    x = stored.normal(7, 160).to(dtype)
    out = moe(x)
    assert out.dtype == dtype
    assert worst_row_error(out, definition(stored, x)) < tolerance
    assert ("ffn.experts: scales span too wide a range" in caplog.text) == (span > MAX_FOLDED_SPAN)
    assert moe(x[:0]).shape == (0, 160)


@pytest.mark.parametrize("path", ["dispatched", "triton"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 0.015)])
def test_any_nvfp4_scales_follow_the_definition(device, request, caplog, path, dtype, tolerance):
    if path == "triton":
        request.getfixturevalue("triton_path")
    stored = StoredMatrices(device, span=20, nvfp4=True)  # the span keeps the shared expert from rounding its input
    moe = load(stored, dtype)
    x = stored.normal(7, 160).to(dtype)
    assert worst_row_error(moe(x), definition(stored, x)) < tolerance
    assert ("ffn.experts: NVFP4 scales" in caplog.text) == (dtype != torch.float32)


@pytest.mark.parametrize(("change", "folds"), [(1, True), (2, False), (0, False), (-1, False)])
def test_nvfp4_folds_only_if_every_scale_is_mxfp4s(device, change, folds):
    stored = StoredMatrices(device, nvfp4=True)
    fp4_experts(stored.source(torch.float32), 2, 64, 160, LIMIT)
    for name in ("e.0.w2", "e.1.w2"):
        scales = stored.normal(64, 5).round().exp2().repeat_interleave(2, 1)
        stored.tensors[f"{name}.weight"][3, :8], scales[3, 0] = 0x88, 0.75  # zeros, whose scale does not matter
        scales[9, 9] *= change if name == "e.1.w2" else 1
        stored.tensors[f"{name}.weight_scale"] = scales.to(torch.float8_e4m3fn)
        stored.tensors[f"{name}.weight_scale_2"].fill_(2**-7)
    down = fp4_experts(stored.source(torch.bfloat16), 2, 64, 160, LIMIT).down
    assert down.folded == folds
    assert torch.equal(down.dequantised(1).double(), stored.matrix("e.1.w2"))


@pytest.mark.parametrize("span", [MAX_FOLDED_SPAN, MAX_FOLDED_SPAN + 1])
def test_packing_is_exact_and_folds_up_to_the_widest_span(device, span):
    stored = StoredMatrices(device, span)
    down = fp4_experts(stored.source(torch.bfloat16), 2, 64, 160, LIMIT).down
    assert down.folded == (span == MAX_FOLDED_SPAN)
    assert torch.equal(down.dequantised(1).double(), stored.matrix("e.1.w2"))


def load_folded(stored, folded, count, hidden, intermediate):
    exact, rounded = (
        fp4_experts(stored.source(dtype), count, hidden, intermediate, LIMIT)
        for dtype in (torch.float32, torch.float16)
    )
    return replace(exact, **{name: getattr(rounded, name) for name in folded})


def assert_near_reference(x, chosen, weights, experts):
    """Each product is checked on the same inputs. Rounding to E4M3 between them turns last bits into flips of 6-12%."""
    operands = quantise_torch(x) if experts.up.folded else Rows.unrounded(x), chosen, weights, experts
    with patch("baton.kernels.moe.fp4.triton_kernel.quantise_triton", wraps=quantise_triton) as rounding:
        out = fp4_moe_triton(*operands)

    def round_the_kernels_instead(middle):
        unordered = rounding.call_args.args[0]
        theirs = unordered[torch.cdist(middle.double(), unordered.double()).argmin(1)]
        assert worst_row_error(theirs, middle) < REFERENCE_TOLERANCE
        return quantise_torch(theirs)

    with patch("baton.kernels.moe.fp4.reference.quantise_torch", round_the_kernels_instead):
        assert worst_row_error(out, fp4_moe_torch(*operands)) < REFERENCE_TOLERANCE


@pytest.mark.parametrize("folded", FOLDINGS, ids="+".join)
@pytest.mark.parametrize(
    ("hidden", "intermediate", "count", "top_k", "token_counts"),
    [
        (160, 96, 4, 2, [1, 7, 20, 270]),
        pytest.param(5120, 2304, 24, 6, [1, 64, 100, 200, 3000], marks=pytest.mark.gpu),
        pytest.param(5120, 288, 24, 6, [1, 100, 3000], marks=pytest.mark.gpu, id="one-of-8-ranks"),
        pytest.param(5120, 2304, 200, 6, [2, 2100], marks=pytest.mark.gpu, id="past-2-GiB"),
    ],
)
def test_kernels_match_their_reference_under_uneven_load(
    device, folded, hidden, intermediate, count, top_k, token_counts
):
    stored = StoredMatrices(device, MAX_FOLDED_SPAN)
    experts = load_folded(stored, folded, count, hidden, intermediate)
    popularity = stored.normal(count)
    popularity[1], popularity[-1] = -100, 100
    for tokens in token_counts:
        x = (stored.normal(tokens, hidden) * (1 + stored.normal(tokens, 1).abs())).half()
        chosen = (stored.normal(tokens, count) + popularity).topk(top_k).indices.int()
        assert_near_reference(x, chosen, stored.normal(tokens, top_k).exp(), experts)


def test_a_token_may_visit_one_expert_twice(device):
    stored, chosen = StoredMatrices(device, MAX_FOLDED_SPAN), torch.tensor([[2, 0, 2], [0, 1, 0]], dtype=torch.int32)
    experts = load_folded(stored, ["up", "down"], 3, 64, 32)
    assert_near_reference(stored.normal(2, 64).half(), chosen.to(device), stored.normal(2, 3).exp(), experts)


@pytest.mark.gpu
@pytest.mark.parametrize("folded", FOLDINGS, ids="+".join)
def test_tiles_of_every_width_match_the_reference(device, folded):
    stored = StoredMatrices(device, MAX_FOLDED_SPAN)
    experts = load_folded(stored, folded, 16, 512, 256)
    loads = torch.tensor([1, 32, 33, 64, 65, 80, 81, 96, 97, 128, 129, 0, 0, 0, 0, 200], device=device)
    chosen = torch.arange(16, dtype=torch.int32, device=device).repeat_interleave(loads)[:, None]
    assert_near_reference(stored.normal(len(chosen), 512).half(), chosen, stored.normal(len(chosen), 1).exp(), experts)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 64, 1000])
def test_a_captured_layer_follows_new_inputs_bit_for_bit(device, tokens):
    stored = StoredMatrices(device)
    moe = load(stored, torch.bfloat16, hidden=5120, intermediate=2304, experts=24, top_k=6)
    x = stored.normal(tokens, 5120).bfloat16()
    moe(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moe(moe(x))
    for _ in range(20):
        x.copy_(stored.normal(tokens, 5120))
        graph.replay()
        assert torch.equal(out, moe(moe(x)))
