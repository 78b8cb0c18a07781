"""The device's copy of a step's inputs and of each running sequence's row, and the batches made from them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.engine.runner.copies import upload
from baton.engine.runner.inputs import BATCH, COLUMNS, INDEX, OUTPUTS, PARTS, POSITION, ROW, START, TAIL, TOKEN
from baton.engine.scheduler.buckets import Bucket, aligned
from baton.engine.scheduler.plan import ON_DEVICE
from baton.models.batch import Batch


def entries_for(bucket: Bucket) -> int:
    return aligned(max(bucket.tokens, bucket.sequences + 1))


class Tables:
    """Every tensor here keeps its address, since graphs read it."""

    def __init__(self, spec: CacheSpec, rows: int, max_length: int, entries: int, device: torch.device) -> None:
        self._spec = spec
        shape = (len(spec.groups), rows + 1, aligned(spec.blocks_for(max_length)))
        self._blocks = torch.full(shape, SCRATCH_BLOCK, dtype=torch.int32, device=device)
        self._is_history = torch.tensor([[group.retention == "history"] for group in spec.groups], device=device)
        self.newest = torch.zeros((rows + 1, 2), dtype=torch.int32, device=device)  # each row's token and position
        self.inputs = torch.zeros((entries, len(PARTS), len(COLUMNS)), dtype=torch.int32, device=device)

    def add_blocks(self, entries: list[tuple[int, int, int, int]]) -> None:
        if entries:
            group, row, index, block = upload(self._blocks.device, np.array(entries, np.int32).T)[0]
            self._blocks[group, row, index] = block

    def resolve(self, entries: Tensor) -> None:
        """Fill in the tokens and positions that only the device knows."""
        known = entries[..., TOKEN : POSITION + 1]
        torch.where(entries[..., TOKEN, None] == ON_DEVICE, self.newest[entries[..., ROW]], known, out=known)

    def batch(self, bucket: Bucket) -> Batch:
        if bucket.outputs:  # streams come first, and each has an output
            self.resolve(self.inputs[: bucket.outputs])
        parts = self.inputs[: entries_for(bucket)].permute(1, 2, 0).contiguous()
        outputs = parts[OUTPUTS, INDEX, : bucket.outputs]
        batch = self.batch_of(parts[BATCH], bucket, outputs)
        if bucket.tail is None:
            return batch
        tail = bucket._replace(tokens=bucket.tail, max_query=min(bucket.max_query, bucket.tail))
        return replace(
            batch, tail=self.batch_of(parts[TAIL], tail, outputs), tail_tokens=parts[TAIL, INDEX, : tail.tokens]
        )

    def batch_of(self, columns: Tensor, bucket: Bucket, outputs: Tensor) -> Batch:
        """`columns` is one part, transposed."""
        size, count = self._spec.block_tokens, bucket.tokens
        tokens, positions, rows, depths, replay_floors, window_floors, held = columns[:INDEX, : aligned(count)]
        blocks = self._blocks[:, rows, positions // size]
        slots = blocks.masked_fill(self._is_history & (positions < held), SCRATCH_BLOCK) * size + positions % size
        names = [group.name for group in self._spec.groups]
        return Batch(
            tokens=tokens[:count],
            positions=positions[:count],
            rows=rows[:count],
            query_starts=columns[START, : bucket.sequences + 1],
            max_query=bucket.max_query,
            max_context=bucket.context,
            block_tables=dict(zip(names, self._blocks, strict=True)),
            slots=dict(zip(names, slots.contiguous()[:, :count], strict=True)),
            replay_floors=replay_floors[:count],
            window_floors=window_floors[:count],
            outputs=outputs,
            draft_depths=depths[:count] if bucket.max_drafts else None,
            max_drafts=bucket.max_drafts,
            is_decode=bucket.is_decode,
        )
