import pytest
import torch

from baton.kernels.gemm.hopper_tiling import tiling
from baton.kernels.gemm.spare_rows import empty_rows, with_spare_rows


@pytest.mark.parametrize("tokens", [1, 9, 96, 160, 640, 4100, 8192])
def test_every_tile_lies_within_the_spare_rows(tokens):
    rows = empty_rows(torch.empty(0), tokens, 4)
    assert rows.shape == (tokens, 4)
    for width in (512, 4096, 28672):
        count = tiling(tokens, 1, width, 8192, 8, 2, 132).tokens
        assert len(with_spare_rows(rows)) >= -(-tokens // count) * count


def test_nothing_past_the_storage_is_read():
    stored = torch.empty(100, 12)
    assert len(with_spare_rows(stored)) == 100
    assert len(with_spare_rows(stored[3:80, 4:].unflatten(1, (2, 4)))) == 97
    assert len(with_spare_rows(stored.view(-1)[5:-7].view(99, 12)[:80])) == 99
