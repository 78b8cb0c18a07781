import pytest
import torch

from baton.kernels.gemm.activations import Rows
from baton.kernels.gemm.activations.reference import quantise_torch
from baton.kernels.moe.exchange import RoutedTokens
from baton.kernels.moe.exchange.reference import pack_tokens_torch, unpack_tokens_torch
from baton.kernels.moe.exchange.triton_kernel import pack_tokens_triton, unpack_tokens_triton
from baton.kernels.rank_sum.reference import rank_sum_torch
from baton.kernels.rank_sum.triton_kernel import rank_sum_triton


@pytest.mark.parametrize("rows_of", [quantise_torch, Rows.unrounded])
@pytest.mark.parametrize(
    ("pack", "unpack"), [(pack_tokens_torch, unpack_tokens_torch), (pack_tokens_triton, unpack_tokens_triton)]
)
def test_tokens_arrive_whole_with_local_experts_and_padding_visits_none(pack, unpack, rows_of, device):
    torch.manual_seed(0)
    chosen = torch.tensor([[4, 0, 9], [1, 2, 3], [5, 6, 7], [8, 6, 4], [7, 8, 9]], dtype=torch.int32, device=device)
    sent = RoutedTokens(rows_of(torch.randn(5, 96).to(device, torch.bfloat16)), chosen, torch.rand(5, 3).to(device))
    rows = torch.tensor([3, 3, 0, 1, 2], dtype=torch.int32, device=device)
    received = unpack(pack(sent, rows), sent, range(4, 7))
    assert received.chosen.tolist() == [[0, 3, 3], [3, 3, 3], [3, 3, 3], [3, 2, 0], [3, 3, 3]]
    assert torch.equal(received.weights, sent.weights)
    assert torch.equal(received.x.dequantised()[[0, 3]], sent.x.dequantised()[[0, 3]])
    assert unpack(pack(sent, None), sent, range(4, 7)).chosen[2].tolist() == [1, 2, 3]


@pytest.mark.parametrize("rank_sum", [rank_sum_torch, rank_sum_triton])
def test_ranks_terms_are_added_from_the_first_to_the_last(rank_sum, device):
    torch.manual_seed(0)
    terms, last = torch.randn(3, 7, 300).to(device), torch.randn(7, 300).to(device)
    assert torch.equal(rank_sum(terms), terms[0] + terms[1] + terms[2])
    assert torch.equal(rank_sum(terms, last), terms[0] + terms[1] + terms[2] + last)
    halves = torch.tensor([[2048], [1], [1]], dtype=torch.float16, device=device)
    assert rank_sum(halves).item() == 2050  # which rounding after each term would lose
