import math

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.moe.plain import Experts
from baton.kernels.moe.plain.reference import plain_moe_torch
from baton.kernels.moe.plain.triton_kernel import plain_moe_triton
from baton.kernels.moe.softmax_routing import Routing
from baton.kernels.moe.softmax_routing.reference import choose_experts_torch
from baton.kernels.moe.softmax_routing.triton_kernel import choose_experts_triton

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # as a share of the largest output


@pytest.mark.parametrize("routing", [Routing(6, 2, 1, True), Routing(512, 10, 3, False)], ids=str)
def test_routing_matches_its_reference(device, routing):
    logits = torch.randn(5, routing.experts + 16, generator=torch.Generator().manual_seed(0)).to(device) * 3
    logits[0, :4] = 20
    torch.testing.assert_close(choose_experts_triton(logits, routing), choose_experts_torch(logits, routing))


def test_padding_names_real_and_distinct_experts(device):
    logits = torch.tensor([[math.nan], [-math.inf], [math.inf]], device=device).repeat(1, 16)
    assert choose_experts_triton(logits, Routing(6, 3, 1, True))[0].tolist() == [[0, 1, 2, 6]] * 3


def assert_both_forms_match_the_formula(device, dtype, tokens, count, top_k, hidden, inner):
    torch.manual_seed(0)
    gate_up = (torch.randn(count + 1, 2 * inner, hidden, device=device) * hidden**-0.5).to(dtype)
    down = (torch.randn(count + 1, hidden, inner, device=device) * inner**-0.5).to(dtype)
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    chosen, weights = choose_experts_torch(
        torch.randn(tokens, count + 1, device=device), Routing(count, top_k, 1, True)
    )
    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(count + 1):
        gate, up = (x.double() @ gate_up[expert].double().T).chunk(2, 1)
        expected += (weights * (chosen == expert)).sum(1, keepdim=True) * (F.silu(gate) * up) @ down[expert].double().T
    for run in (plain_moe_torch, plain_moe_triton):
        actual = run(x, chosen, weights, Experts(gate_up, down)).sum(1)
        torch.testing.assert_close(
            actual.double(), expected, atol=TOLERANCE[dtype] * expected.abs().max().item(), rtol=0
        )


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 19), (torch.float16, 1), (torch.float16, 70)], ids=str)
def test_products_match_the_formula(device, dtype, tokens):
    assert_both_forms_match_the_formula(device, dtype, tokens, count=4, top_k=2, hidden=80, inner=48)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 700, 3000])
def test_released_shapes(device, tokens):
    assert_both_forms_match_the_formula(device, torch.bfloat16, tokens, count=256, top_k=8, hidden=2048, inner=512)
