"""Each running sequence's row of device state, and the batches made from it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.engine.device import upload
from baton.engine.plan import ON_DEVICE, Chunk
from baton.models.batch import Batch


class Span(NamedTuple):
    """A chunk, reduced to what the device is told."""

    row: int
    start: int
    tokens: list[int]
    replay_floor: int = 0
    held: int = 0
    samples: bool = True

    @classmethod
    def of(cls, chunk: Chunk) -> "Span":
        sequence = chunk.sequence
        held = sequence.holding.match.held
        return cls(sequence.row, chunk.start, chunk.tokens, sequence.replay_floor, held, chunk.samples)


def token_columns(spans: list[Span], width: int) -> NDArray[np.int32]:
    """[5, width]: each token's id, position, row, replay floor and held history. The rest is padding."""
    sizes = [len(span.tokens) for span in spans]
    total = sum(sizes)
    columns = np.zeros((5, width), np.int32)
    if spans:
        columns[0, :total] = [token for span in spans for token in span.tokens]
        columns[1:, :total] = np.repeat([(s.start, s.row, s.replay_floor, s.held) for s in spans], sizes, axis=0).T
        columns[1, :total] += np.arange(total) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return columns


def aligned(tokens: int) -> int:
    """A width that puts every line of an int32 matrix on a 16-byte boundary."""
    return -(-tokens // 4) * 4


class Tables:
    def __init__(self, spec: CacheSpec, rows: int, max_length: int, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        shape = (len(spec.groups), rows + 1, aligned(spec.blocks_for(max_length)))
        self._blocks = torch.full(shape, SCRATCH_BLOCK, dtype=torch.int32, device=device)
        self._is_history = torch.tensor([[group.retention == "history"] for group in spec.groups], device=device)
        self.last_tokens = torch.zeros(rows + 1, dtype=torch.int32, device=device)

    def add_blocks(self, entries: list[tuple[int, int, int, int]]) -> None:
        if entries:
            group, row, index, block = upload(self._device, np.array(entries, np.int32).T)[0]
            self._blocks[group, row, index] = block

    def batch(self, spans: list[Span]) -> Batch:
        """The batch for any mixture of chunks, with a tail if some tokens lie below their replay floor."""
        batch = self._plain_batch(spans)
        if all(span.start >= span.replay_floor for span in spans):
            return batch
        kept: list[int] = []
        tails, offset = [], 0
        for span in spans:
            skipped = max(0, span.replay_floor - span.start)
            if skipped < len(span.tokens):
                tails.append(span._replace(start=span.start + skipped, tokens=span.tokens[skipped:]))
                kept += range(offset + skipped, offset + len(span.tokens))
            offset += len(span.tokens)
        tail = self._plain_batch(tails)
        (tail_tokens,) = upload(self._device, np.array(kept, np.int32))
        return replace(batch, tail=tail, tail_tokens=tail_tokens, outputs=tail.outputs)

    def batch_from_columns(
        self, columns: Tensor, count: int, query_starts: Tensor, outputs: Tensor, max_query: int, max_context: int
    ) -> Batch:
        """Device work only, so that a CUDA graph can hold it."""
        size = self._spec.block_tokens
        tokens, positions, rows, replay_floors, held = columns
        blocks = self._blocks[:, rows, positions // size]
        slots = blocks.masked_fill(self._is_history & (positions < held), SCRATCH_BLOCK) * size + positions % size
        names = [group.name for group in self._spec.groups]
        return Batch(
            tokens=torch.where(tokens == ON_DEVICE, self.last_tokens[rows], tokens)[:count],
            positions=positions[:count],
            rows=rows[:count],
            query_starts=query_starts,
            max_query=max_query,
            max_context=max_context,
            block_tables=dict(zip(names, self._blocks, strict=True)),
            slots=dict(zip(names, slots.contiguous()[:, :count], strict=True)),
            replay_floors=replay_floors[:count],
            window_floors=torch.zeros_like(positions[:count]),
            outputs=outputs,
        )

    def _plain_batch(self, spans: list[Span]) -> Batch:
        sizes = [len(span.tokens) for span in spans]
        query_starts = np.cumsum([0, *sizes], dtype=np.int32)
        outputs = query_starts[1:][np.array([span.samples for span in spans], bool)] - 1
        count = sum(sizes)
        columns, starts, wanted = upload(self._device, token_columns(spans, aligned(count)), query_starts, outputs)
        max_context = max((span.start + len(span.tokens) for span in spans), default=0)
        return self.batch_from_columns(columns, count, starts, wanted, max(sizes, default=0), max_context)
