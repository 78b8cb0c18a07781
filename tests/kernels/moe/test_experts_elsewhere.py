"""Pairs whose expert another rank holds."""

import pytest
import torch

from baton.kernels.moe.pair_sorting import sort_pairs
from baton.kernels.moe.routing import combine
from tests.support.expert_kernels import COUNT, HELD, TOP_K, block, fp4, plain
from tests.support.matrices import StoredMatrices


@pytest.fixture
def poisoned(monkeypatch):
    """Memory that nothing writes holds NaN, or integers that are far out of range."""
    allocate = torch.Tensor.new_empty

    def new_empty(*arguments, **options):
        tensor = allocate(*arguments, **options)
        if tensor.is_floating_point():
            tensor.view(torch.uint8).fill_(0xFF)
        else:
            tensor.copy_(2**20 + torch.arange(tensor.numel()).view(tensor.shape))
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.mark.parametrize(
    ("pairs", "served", "held"),
    [(2, 0, 3), (2, 2, 3), (3, 1, 3), (200, 0, 3), (200, 37, 3), (1024, 1024, 3), (1100, 900, 513)]
    + [pytest.param(pairs, 9000, 384, marks=pytest.mark.gpu) for pairs in (16384, 50000)],
)
def test_tiles_hold_each_served_pair_once_and_nothing_else(pairs, served, held, device, poisoned):
    torch.manual_seed(0)
    ids = torch.cat([torch.randint(held, (served,)), torch.full((pairs - served,), held)])[torch.randperm(pairs)]
    order, tiles = (each.cpu() for each in sort_pairs(ids.int()[:, None].to(device), held, 16))
    listed = [(expert, pair) for expert, first, end, _ in tiles.tolist() for pair in order[first:end][:16].tolist()]
    assert sorted(listed) == sorted((expert, pair) for pair, expert in enumerate(ids.tolist()) if expert < held)
    used = sum(-(-count // 16) for count in ids.bincount()[:held].tolist())
    assert (tiles[:, 1] < tiles[:, 2]).tolist() == [index < used for index in range(len(tiles))]
    assert (tiles[:, 3] == used).all()
    assert tiles[:, 0].max() < held
    assert tiles[-1, 2] == served


@pytest.mark.parametrize("kind", [fp4, block, plain])
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"),
    [(9, 64, 32), (1, 64, 32), *(pytest.param(tokens, 5120, 1152, marks=pytest.mark.gpu) for tokens in (8, 2000))],
)
def test_the_sum_over_some_experts_is_that_of_their_pairs(kind, tokens, hidden, inner, device, triton_path, poisoned):
    stored = StoredMatrices(device)
    run, x = kind(stored, torch.float16, hidden, inner), stored.normal(tokens, hidden).half()
    weights, chosen = stored.normal(tokens, COUNT).sigmoid().topk(TOP_K)
    every_pair = run(x, chosen.int(), weights, count=COUNT, among=None)
    local = chosen.clamp(max=HELD).int()
    held_pairs = run(x, local, weights, count=HELD, among=COUNT)
    assert held_pairs[local == HELD].isnan().all()
    expected = (every_pair.float() * (chosen < HELD)[:, :, None]).sum(1).half()
    torch.testing.assert_close(combine(held_pairs, None, local, HELD), expected)
