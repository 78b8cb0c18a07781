import pytest
import torch

from baton.kernels.indexer.block_scores.reference import block_scores_torch
from baton.kernels.indexer.logits.reference import index_logits_torch, pool_logits_torch
from baton.kernels.indexer.logits.triton_kernel import index_logits_triton, pool_logits_triton
from baton.kernels.indexer.top_k.reference import top_k_torch
from baton.kernels.kv_cache.row_formats import FP4_E8M0, FP4_HADAMARD, FP8_HADAMARD, dequantise, quantise
from tests.support.packed_rows import random_rows, scattered_pages

CASES = pytest.mark.parametrize(
    ("dtype", "row_format", "width", "ratio"),
    [
        (torch.float32, None, 64, 2),
        (torch.float32, FP4_E8M0, 64, 1),
        (torch.float16, FP4_E8M0, 128, 2),
        pytest.param(torch.bfloat16, FP4_E8M0, 64, 1, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, FP4_E8M0, 128, 2, marks=pytest.mark.gpu),
    ],
)


def operands_for(spans, dtype, row_format, width, ratio, device, heads=32):
    torch.manual_seed(0)
    if device.type == "cuda":
        spans = [*spans, range(300_000, 300_001)]
    pages, used, count = scattered_pages(spans, 16 // ratio, ratio, device)
    queries = torch.randn(len(pages.positions), heads, width, device=device).to(dtype)
    weights = torch.randn(len(queries), heads, device=device).to(dtype)
    return queries, weights, random_rows(count, used, width, row_format, dtype, device), pages, ratio


def assert_same_scores(scores, expected):
    assert torch.equal(scores.lengths, expected.lengths)
    torch.testing.assert_close(scores.masked(), expected.masked(), atol=5e-4, rtol=0)  # scores are about 50


@CASES
def test_ragged_runs_equal_the_reference(device, dtype, row_format, width, ratio):
    spans = [range(5), range(601, 602), range(3, 66), range(254, 260)]
    operands = *operands_for(spans, dtype, row_format, width, ratio, device), 1 << 19 if device.type == "cuda" else 700
    assert_same_scores(index_logits_triton(*operands, one_each=False), index_logits_torch(*operands))


@CASES
def test_single_tokens_equal_the_reference(device, dtype, row_format, width, ratio):
    spans = [range(position, position + 1) for position in (0, 1, 127, 256, 601)]
    operands = *operands_for(spans, dtype, row_format, width, ratio, device), 1 << 19 if device.type == "cuda" else 700
    assert_same_scores(index_logits_triton(*operands, one_each=True), index_logits_torch(*operands))


@pytest.mark.parametrize("one_each", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("row_format", "ratio"), [(FP4_HADAMARD, 4), (FP8_HADAMARD, 1)])
def test_64_heads_equal_the_reference(device, dtype, row_format, ratio, one_each):
    queries, weights, *rest = operands_for([range(2, 5), range(299, 301)], dtype, row_format, 128, ratio, device, 64)
    operands = queries, weights / 2, *rest, 1 << 19 if device.type == "cuda" else 700
    assert_same_scores(index_logits_triton(*operands, one_each), index_logits_torch(*operands))


@CASES
def test_pooled_scores_equal_the_reference(device, dtype, row_format, width, ratio):
    operands = operands_for([range(2), range(319, 322), range(701, 704)], dtype, row_format, width, ratio, device)
    every = index_logits_torch(*operands, int(operands[3].positions.max()) + 1)
    pool = top_k_torch(block_scores_torch(every, 8), 20)
    assert_same_scores(pool_logits_triton(*operands, pool, 8), pool_logits_torch(*operands, pool, 8))


def rounded_operands(row_format, heads, ratio, device):
    """Runs that start and end inside a step of tokens, cross groups of them, and see no key or several tiles."""
    spans = [range(5), range(601, 602), range(3, 266), range(1277, 1284), range(2), range(40, 41)]
    queries, *rest = operands_for(spans, torch.bfloat16, row_format, 128, ratio, device, heads)
    sizes = 2.0 ** torch.randint(-2, 1, (*queries.shape[:2], 4), device=device).repeat_interleave(32, 2)
    return dequantise(*quantise(queries * sizes, row_format), row_format).bfloat16(), *rest, 1 << 19


@pytest.mark.gpu
@pytest.mark.parametrize(("row_format", "heads", "ratio"), [(FP4_E8M0, 32, 1), (FP4_HADAMARD, 64, 4)])
def test_rounded_fp4_scores_equal_the_reference(device, row_format, heads, ratio):
    *operands, longest = rounded_operands(row_format, heads, ratio, device)
    expected = index_logits_torch(*operands, longest)
    for one_each in (False, True):
        assert_same_scores(index_logits_triton(*operands, longest, one_each, rounded=True), expected)
    pool = top_k_torch(block_scores_torch(expected, 8), 20)
    assert_same_scores(pool_logits_triton(*operands, pool, 8, rounded=True), pool_logits_torch(*operands, pool, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("one_each", [False, True])
def test_rounded_fp8_scores_lose_only_the_bits_of_a_short_sum(device, one_each):
    operands = rounded_operands(FP8_HADAMARD, 64, 1, device)
    scores, expected = index_logits_triton(*operands, one_each, rounded=True), index_logits_torch(*operands)
    assert torch.equal(scores.lengths, expected.lengths)
    largest = float(expected.masked().max())
    torch.testing.assert_close(scores.masked(), expected.masked(), atol=largest * 2**-11, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("one_each", [False, True])
@pytest.mark.parametrize("span", [14, 15, 40])
def test_small_blocks_of_a_key_are_exact_up_to_the_widest_span(device, span, one_each):
    queries, weights, keys, *rest = rounded_operands(FP4_E8M0, 32, 1, device)
    # Each head reads one channel of the small blocks, so the sums are exact and any error is the fold's.
    queries = torch.eye(128, device=device)[32::3].expand_as(queries).bfloat16().contiguous()
    keys.scales[:] = torch.tensor([127 + span, 127, 127, 127], device=device)
    operands = queries, torch.ones_like(weights), keys, *rest
    scores, expected = index_logits_triton(*operands, one_each, rounded=True), index_logits_torch(*operands)
    moved = 0 if span <= 14 else 2.0 ** (span - 16)  # half of E4M3's least step
    torch.testing.assert_close(scores.masked(), expected.masked(), atol=32 * moved, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("row_format", "heads", "width", "ratio"),
    [
        (FP4_E8M0, 32, 128, 1),
        (FP4_HADAMARD, 64, 128, 4),
        (FP8_HADAMARD, 64, 128, 1),
        (FP8_HADAMARD, 32, 128, 1),
        (FP4_E8M0, 32, 64, 2),
        (None, 32, 128, 1),
    ],
)
def test_a_scores_bits_are_the_same_by_token_by_run_and_from_a_pool(device, row_format, heads, width, ratio):
    spans = [range(5), range(601, 602), range(3, 266), range(1277, 1284)]
    queries, *rest = operands_for(spans, torch.bfloat16, row_format, width, ratio, device, heads)
    if row_format:
        sizes = 2.0 ** torch.randint(-6, 1, (*queries.shape[:2], width // 32), device=device).repeat_interleave(32, 2)
        queries = dequantise(*quantise(queries * sizes, row_format), row_format).bfloat16()
    by_token, by_run = (index_logits_triton(queries, *rest, 1 << 19, each, rounded=True) for each in (True, False))
    assert torch.equal(by_token.masked(), by_run.masked())
    every_block = torch.arange(256, dtype=torch.int32, device=device).repeat(len(queries), 1)
    pooled = pool_logits_triton(queries, *rest, every_block, 8, rounded=True)
    assert torch.equal(pooled.masked()[:-1, :2048], by_run.masked()[:-1, :2048])  # the last token sees more than that
