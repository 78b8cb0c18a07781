import pytest
import torch

from baton.kernels.kv_cache.pool_groups.reference import pool_groups_torch
from baton.kernels.kv_cache.pool_groups.triton_kernel import pool_groups_triton
from tests.support.packed_rows import scattered_pages


@pytest.mark.parametrize(
    ("ratio", "halves", "width"),
    [(4, 2, 160), (128, 1, 48), *(pytest.param(*each, marks=pytest.mark.gpu) for each in [(4, 2, 640), (128, 1, 512)])],
)
def test_groups_that_span_steps_equal_the_reference(device, ratio, halves, width):
    torch.manual_seed(0)
    spans = [range(5), range(126, 129), range(255, 256), range(3, 4)]
    pages, written, count = scattered_pages(spans, 16, 1, device)
    slots = pages.slots(pages.positions[:, None])[:, 0]
    pending = torch.full((count, 2 * halves * width), torch.nan, device=device)
    pending[written] = 2 * torch.randn_like(pending[written])
    pending[slots] = torch.nan
    operands = 2 * torch.randn_like(pending[slots]), torch.randn(ratio, halves * width, device=device), halves, pages
    references_pending, ends = pending.clone(), (pages.positions + 1) % ratio == 0
    pooled, expected = (
        pool_groups_triton(*operands, slots, pending),
        pool_groups_torch(*operands, slots, references_pending),
    )
    torch.testing.assert_close(pooled[ends], expected[ends])
    torch.testing.assert_close(pending, references_pending, atol=0, rtol=0, equal_nan=True)
