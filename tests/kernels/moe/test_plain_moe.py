import math

import pytest
import torch

from baton.kernels.moe.plain import Experts
from baton.kernels.moe.plain.reference import plain_moe_torch
from baton.kernels.moe.plain.triton_kernel import plain_moe_triton
from baton.kernels.moe.softmax_routing import Routing
from baton.kernels.moe.softmax_routing.reference import choose_experts_torch
from baton.kernels.moe.softmax_routing.triton_kernel import choose_experts_triton
from baton.kernels.moe.swiglu import ExpertBiases, Swiglu

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # as a share of the largest output


@pytest.mark.parametrize("routing", [Routing(6, 2, 1, True), Routing(512, 10, 3, False)], ids=str)
def test_routing_matches_its_reference(device, routing):
    logits = torch.randn(5, routing.experts + 16, generator=torch.Generator().manual_seed(0)).to(device) * 3
    logits[0, :4] = 20
    for bias in (None, torch.linspace(-3, 3, routing.experts, device=device)):
        torch.testing.assert_close(
            *(run(logits, routing, bias) for run in (choose_experts_triton, choose_experts_torch))
        )


def test_padding_names_real_and_distinct_experts(device):
    logits = torch.tensor([[math.nan], [-math.inf], [math.inf]], device=device).repeat(1, 16)
    assert choose_experts_triton(logits, Routing(6, 3, 1, True))[0].tolist() == [[0, 1, 2, 6]] * 3


def draw(device, dtype, tokens, count, top_k, hidden, inner, like_gpt_oss=False):
    torch.manual_seed(0)
    gate_up = (torch.randn(count + 1, 2 * inner, hidden, device=device) * hidden**-0.5).to(dtype)
    down = (torch.randn(count + 1, hidden, inner, device=device) * inner**-0.5).to(dtype)
    x, experts = torch.randn(tokens, hidden, device=device).to(dtype), Experts(gate_up, down)
    if like_gpt_oss:
        biases = ExpertBiases(*(torch.randn(stack.shape[:2], device=device) for stack in (gate_up, down)))
        experts = experts._replace(activation=Swiglu(1.5, 1.702, 1.0), biases=biases)
    routing = Routing(count, top_k, 1, True)
    return x, *choose_experts_torch(torch.randn(tokens, count + 1, device=device), routing), experts


def assert_both_forms_match_the_formula(device, dtype, tokens, **sizes):
    x, chosen, weights, experts = draw(device, dtype, tokens, **sizes)
    expected, (limit, slope, offset) = torch.zeros_like(x, dtype=torch.float64), experts.activation
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
        up_bias, down_bias = (each[expert] for each in experts.biases) if experts.biases else (0, 0)
        gate, up = (x.double() @ gate_up.double().T + up_bias).chunk(2, 1)
        gate = gate.clamp(max=limit)
        middle = gate / (1 + (-slope * gate).exp()) * (up.clamp(-limit, limit) + offset)
        expected += (weights * (chosen == expert)).sum(1, keepdim=True) * (middle @ down.double().T + down_bias)
    for run in (plain_moe_torch, plain_moe_triton):
        actual = run(x, chosen, weights, experts).sum(1)
        torch.testing.assert_close(
            actual.double(), expected, atol=TOLERANCE[dtype] * expected.abs().max().item(), rtol=0
        )


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 19), (torch.float16, 1), (torch.float16, 70)], ids=str)
def test_products_match_the_formula(device, dtype, tokens):
    assert_both_forms_match_the_formula(device, dtype, tokens, count=4, top_k=2, hidden=80, inner=48)


def test_biases_and_a_clamped_activation_match_the_formula(device):
    sizes = {"count": 4, "top_k": 2, "hidden": 80, "inner": 48}
    assert_both_forms_match_the_formula(device, torch.float32, 19, **sizes, like_gpt_oss=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("inner", "like_gpt_oss"), [(768, False), (768, True), (720, True)])
def test_a_tokens_bits_do_not_depend_on_the_others(device, inner, like_gpt_oss):
    """The Gluon kernel does not take a width of 720."""
    x, chosen, weights, experts = draw(device, torch.bfloat16, 8192, 31, 3, 2880, inner, like_gpt_oss)
    whole = plain_moe_triton(x, chosen, weights, experts)
    for tokens in (2**power for power in range(13)):
        assert torch.equal(plain_moe_triton(x[:tokens], chosen[:tokens], weights[:tokens], experts), whole[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 700, 3000])
def test_released_shapes(device, tokens):
    assert_both_forms_match_the_formula(device, torch.bfloat16, tokens, count=256, top_k=8, hidden=2048, inner=512)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3, 300])
def test_widths_that_end_within_a_tile(device, tokens):
    sizes = {"count": 7, "top_k": 2, "hidden": 320, "inner": 192}
    assert_both_forms_match_the_formula(device, torch.bfloat16, tokens, **sizes, like_gpt_oss=True)
