import pytest
import torch

from baton.kernels.moe.routing import Gate
from baton.kernels.moe.routing.reference import combine_torch, route_torch
from baton.kernels.moe.routing.triton_kernel import combine_triton, route_triton
from baton.kernels.moe.softmax_routing import Routing
from baton.kernels.moe.softmax_routing.reference import choose_experts_torch
from baton.kernels.moe.softmax_routing.triton_kernel import choose_experts_triton

either_route = pytest.mark.parametrize("route", [route_torch, route_triton])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "experts", "depth", "top_k", "normalise"),
    [
        (17, 24, 608, 6, True),
        (3, 384, 64, 6, False),
        (3, 8, 64, 1, True),
        pytest.param(1000, 384, 5120, 6, True, marks=pytest.mark.gpu),
    ],
)
def test_routing_matches_its_reference(device, dtype, tokens, experts, depth, top_k, normalise):
    torch.manual_seed(0)
    # Sums of small integers are exact in any order, so that the choices must be the same.
    x = torch.randint(-2, 3, (tokens, depth)).to(device, dtype)
    weight = (torch.randint(-2, 3, (experts, depth)) / 32).to(device, dtype)
    gate = Gate(weight, torch.randn(experts).to(device), top_k, 1.5, normalise)
    (chosen, weights), (expected, expected_weights) = route_triton(x, gate), route_torch(x, gate)
    assert torch.equal(chosen, expected)
    torch.testing.assert_close(weights, expected_weights, rtol=1e-5, atol=0)


@either_route
def test_scores_keep_their_digits_far_below_zero(device, route):
    logits = torch.tensor([30, 0, -2.7, -2.8, -9, -20, -40], dtype=torch.float64)
    gate = Gate(torch.eye(7, 32, device=device), torch.zeros(7, device=device), 7, 1, normalise=False)
    _, weights = route(torch.nn.functional.pad(logits, (0, 25))[None].to(device, torch.float32), gate)
    torch.testing.assert_close(weights[0].cpu().double(), logits.exp().log1p().sqrt(), rtol=1e-5, atol=0)


@either_route
def test_tied_and_undefined_scores_name_the_first_experts(device, route):
    gate = Gate(torch.ones(24, 32, device=device), torch.zeros(24, device=device), 3, 1, normalise=True)
    chosen, _ = route(torch.tensor([[0.0], [torch.nan]], device=device).repeat(1, 32), gate)
    assert chosen.tolist() == [[0, 1, 2], [0, 1, 2]]


@either_route
def test_a_rank_numbers_its_own_experts_from_zero(device, route):
    gate = Gate(torch.ones(6, 32, device=device), torch.arange(6.0, device=device), 5, 1, normalise=True)
    chosen, _ = route(torch.zeros(1, 32, device=device), gate, held=range(2, 5))
    assert chosen.tolist() == [[3, 2, 1, 0, 3]]


@pytest.mark.parametrize("choose", [choose_experts_torch, choose_experts_triton])
def test_so_does_softmax_routing(device, choose):
    chosen, _ = choose(torch.arange(16.0, device=device)[None], Routing(6, 5, 0, True), held=range(2, 5))
    assert chosen.tolist() == [[3, 2, 1, 0, 3]]


@either_route
def test_image_tokens_are_steered_by_their_own_bias(device, route):
    bias = torch.arange(6.0, device=device)
    gate = Gate(torch.ones(6, 32, device=device), bias, 2, 1, normalise=True, image_bias=-bias)
    chosen, _ = route(torch.zeros(3, 32, device=device), gate, torch.tensor([False, True, False], device=device))
    assert chosen.tolist() == [[5, 4], [0, 1], [5, 4]]


@either_route
def test_a_table_routes_text_but_not_images(device, route):
    bias, table = torch.arange(6.0, device=device), torch.tensor([[2, 3], [4, 1]], dtype=torch.int32, device=device)
    gate = Gate(torch.eye(6, 32, device=device), bias, 2, 1, normalise=False, image_bias=-9 * bias, table=table)
    x, ids = torch.arange(32.0, device=device).repeat(3, 1), torch.tensor([1, 1, 0], dtype=torch.int32, device=device)
    chosen, weights = route(x, gate, torch.tensor([False, True, False], device=device), ids)
    assert chosen.tolist() == [[4, 1], [0, 1], [2, 3]]
    torch.testing.assert_close(weights, torch.nn.functional.softplus(chosen.float()).sqrt())


@pytest.mark.parametrize(("experts", "groups"), [(12, 4), (256, 8)])
def test_routing_within_groups_matches_its_reference(device, experts, groups):
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (9, 64)).float().to(device), (torch.randint(-2, 3, (experts, 64)) / 16).to(device)
    x[0] = torch.nan
    gate = Gate(weight, torch.randn(experts).to(device) / 4, 4, 2.5, True, None, None, True, groups, groups // 2)
    (chosen, weights), (expected, expected_weights) = route_triton(x, gate), route_torch(x, gate)
    assert torch.equal(chosen, expected)
    torch.testing.assert_close(weights[1:], expected_weights[1:], rtol=1e-5, atol=0)


def test_combine_matches_its_reference(device):
    routed, shared = torch.randn(3, 6, 1100, device=device), torch.randn(3, 1100, device=device)
    torch.testing.assert_close(combine_triton(routed, shared), combine_torch(routed, shared))
