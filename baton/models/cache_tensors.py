"""The device memory behind a cache declaration."""

import torch
from torch import Tensor

from baton.cache.spec import CacheSpec

_FIELD_ALIGNMENT = 256


class CacheTensors:
    """One byte arena for each group, and a contiguous [blocks, rows per block, *shape] view for each field.

    Memory that nothing has written holds anything, NaN included.
    """

    def __init__(self, spec: CacheSpec, block_counts: dict[str, int], device: torch.device) -> None:
        self.spec, self.blocks, self.device = spec, block_counts, device
        self.arenas: dict[str, Tensor] = {}
        self.layouts: dict[str, list[tuple[int, int]]] = {}  # by group: each field's (offset, bytes per block)
        self._fields: dict[str, Tensor] = {}
        for group in spec.groups:
            blocks = block_counts[group.name]
            layout, size = [], 0
            for field in group.fields:
                block_bytes = field.block_bytes(spec.block_tokens)
                layout.append((size, block_bytes))
                size += -(-blocks * block_bytes // _FIELD_ALIGNMENT) * _FIELD_ALIGNMENT
            arena = torch.empty(size, dtype=torch.uint8, device=device)
            for field, (offset, block_bytes) in zip(group.fields, layout, strict=True):
                values = arena[offset : offset + blocks * block_bytes].view(getattr(torch, field.dtype))
                self._fields[field.name] = values.view(blocks, -1, *field.shape)
                self._fields[field.name][0].zero_()  # padding tokens read the scratch block
            self.arenas[group.name] = arena
            self.layouts[group.name] = layout

    def __getitem__(self, field: str) -> Tensor:
        return self._fields[field]
