"""Poisoned stores of cached rows, for testing the kernels that read and write them."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from baton.kernels import hardware
from baton.kernels.attention import tile_softmax
from baton.kernels.attention.sparse import hopper_split
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.slot_lists import Pages
from baton.kernels.kv_cache.tail_rotation import rotation_table
from tests.support.direct import POISON


def poisoned_rows(count, width, row_format, dtype, device):
    if row_format is None:
        return Rows(torch.full((count, width), torch.nan, dtype=dtype, device=device))
    values = torch.full((count, row_format.value_bytes(width)), POISON, dtype=torch.uint8, device=device)
    return Rows(values, values.new_full((count, row_format.scale_bytes(width)), POISON), row_format)


def random_rows(count, slots, width, row_format, dtype, device):
    """Random rows at `slots` and poison elsewhere. Runs of 16 channels differ in size, so scales differ too."""
    rows = poisoned_rows(count, width, row_format, dtype, device)
    sizes = 2 ** (3 * torch.rand(len(slots), width // 16, 1, device=device) - 2)
    rows.write(slots, (torch.randn(len(slots), width // 16, 16, device=device) * sizes).flatten(1))
    return rows


def rotary(length, rotated, device):
    return rotation_table(0.7 ** torch.arange(rotated // 2, device=device), length)


def scattered_pages(spans, block_rows, ratio, device):
    """Pages for one range of positions a sequence, on shuffled blocks. Also the slots in use, and the slot count."""
    width = max(span.stop for span in spans) // ratio // block_rows + 1
    table = (torch.randperm(len(spans) * width, dtype=torch.int32) + 1).view(len(spans), width)
    sequences = torch.cat([torch.full((len(span),), row, dtype=torch.int32) for row, span in enumerate(spans)])
    positions = torch.cat([torch.arange(span.start, span.stop, dtype=torch.int32) for span in spans])
    every = (table[:, :, None] * block_rows + torch.arange(block_rows)).flatten(1)
    used = torch.cat([every[row, : span.stop // ratio] for row, span in enumerate(spans)])
    pages = Pages(table.to(device), sequences.to(device), positions.to(device), block_rows)
    return pages, used.to(device), (table.numel() + 1) * block_rows


@contextmanager
def split_among(splits, queries):
    """Let up to so many programs share each token's rows, as they would on a GPU of the right size."""
    programs = len(queries) * -(-queries.shape[1] // tile_softmax.tiling_for(queries).heads)
    device = SimpleNamespace(**vars(hardware) | {"multiprocessors": lambda device: splits * programs})
    with (
        patch.multiple(tile_softmax, hardware=device, _FEWEST_SPLITS=2),
        patch.object(hopper_split, "suits", lambda *_: splits > 1),
        patch.object(hopper_split, "hardware", device),
    ):
        yield
