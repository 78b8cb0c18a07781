"""The reference in plain torch, which also serves on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.kernels.kv_cache.slot_lists.operands import Pages


def window_slots_torch(pages: Pages, window: int, floors: Tensor | None) -> Tensor:
    indices = pages.positions[:, None] + torch.arange(1 - window, 1, dtype=torch.int32, device=pages.table.device)
    return pages.slots(indices if floors is None else torch.where(indices >= floors[:, None], indices, -1))


def selected_slots_torch(
    pages: Pages, selection: Tensor, pool: Tensor | None, pool_block: int
) -> tuple[Tensor, Tensor]:
    if pool is not None:
        blocks = pool.gather(1, selection.clamp(min=0).long() // pool_block)
        selection = torch.where(selection >= 0, blocks * pool_block + selection % pool_block, -1)
    return selection, pages.slots(selection)


def pooled_slots_torch(pages: Pages, groups: Tensor, ratio: int, first: int) -> Tensor:
    finished = (pages.positions[:, None] + 1) // ratio
    groups = pad(groups, (0, 1), value=-1).scatter(1, finished.clamp(max=groups.shape[1]).long(), finished)
    indices = (groups[:, :, None] * ratio + torch.arange(ratio, dtype=torch.int32, device=groups.device)).flatten(1)
    return pages.slots(torch.where((indices >= first) & (indices <= pages.positions[:, None]), indices, -1))
