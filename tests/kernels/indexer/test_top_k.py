import pytest
import torch

from baton.kernels.indexer.block_scores.reference import block_scores_torch
from baton.kernels.indexer.block_scores.triton_kernel import block_scores_triton
from baton.kernels.indexer.top_k import Scores
from baton.kernels.indexer.top_k.reference import top_k_torch
from baton.kernels.indexer.top_k.triton_kernel import top_k_triton

DRAWS = {
    "distinct": torch.randn,
    "negative": lambda count: -torch.rand(count) - 1,
    "few_values": lambda count: torch.randint(-2, 3, (count,)).float(),
    "signed_zeros": lambda count: torch.randn(count) * (torch.rand(count) < 4 / max(count, 1)),
    "last_bits": lambda count: (torch.randint(3000, (count,)).int() + 0x3F800000).view(torch.float32),
    "infinite": lambda count: torch.tensor([-torch.inf, torch.inf])[(torch.rand(count) < 0.01).long()],
    "rising": lambda count: torch.arange(count).float(),
}


def ragged(rows, device, filler):
    scores = Scores.empty(len(rows), max(map(len, rows)), device)
    scores.values.fill_(filler)
    for index, row in enumerate(rows):
        scores.values[index, : len(row)], scores.lengths[index] = row, len(row)
    return scores


@pytest.mark.parametrize("select", [top_k_torch, top_k_triton])
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(("k", "lengths"), [(4, [0, 1, 4, 5, 32, 33, 257, 2100]), (12, [11, 13, 128, 1030])])
def test_the_best_are_chosen_and_the_lowest_index_wins_ties(device, select, draw, k, lengths):
    torch.manual_seed(0)
    rows = [DRAWS[draw](length) for length in lengths]
    chosen = select(ragged(rows, device, torch.inf), k).tolist()
    for row, indices in zip(rows, chosen, strict=True):
        ranked = sorted((-value, index) for index, value in enumerate(row.tolist()))
        assert indices == sorted(index for _, index in ranked[:k]) + [-1] * (k - len(row))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 2048])
def test_released_sizes_equal_the_reference(device, k):
    torch.manual_seed(0)
    lengths = [k, k + 1, 8 * k, 8 * k + 1, 64 * k + 3, 1 << 20]
    scores = ragged([draw(length) for draw in DRAWS.values() for length in lengths], device, torch.nan)
    assert torch.equal(top_k_triton(scores, k), top_k_torch(scores, k))


@pytest.mark.parametrize("length", [16384, 16385])
def test_a_row_may_fill_the_top_of_the_tree_or_outgrow_it(device, length):
    torch.manual_seed(0)
    scores = ragged([torch.randn(length), torch.arange(length).float()], device, torch.inf)
    assert torch.equal(top_k_triton(scores, 3), top_k_torch(scores, 3))


def test_nan_scores_still_give_distinct_indices_within_the_row(device):
    row = torch.full((300,), -1, dtype=torch.int32).view(torch.float32)
    chosen = top_k_triton(ragged([row], device, 0), 4)[0].tolist()
    assert len(set(chosen) & set(range(300))) == 4


@pytest.mark.parametrize("score", [block_scores_torch, block_scores_triton])
def test_blocks_score_their_best_row_and_the_newest_is_pinned(device, score):
    torch.manual_seed(0)
    rows = [torch.randn(length) for length in (0, 1, 8, 9, 16, 2500)]
    blocks = score(ragged(rows, device, torch.nan), 8)
    for row, values, length in zip(rows, blocks.values, blocks.lengths, strict=True):
        expected = [float(block.max()) for block in row.split(8)[:-1]] + [torch.inf] * (len(row) > 0)
        assert values[:length].tolist() == expected
