"""Each running sequence's row of device state, and the batches made from it."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.cache.pool import SCRATCH_BLOCK
from baton.cache.spec import CacheSpec
from baton.distributed.process_group import ProcessGroup
from baton.engine.runner.copies import upload
from baton.engine.runner.step import Span
from baton.engine.scheduler.plan import ON_DEVICE
from baton.models.batch import Batch, ImageRun

COLUMNS = 6  # for each token: its id, position, row, replay floor, window floor and held history
EncodedImages = dict[int, dict[int, Tensor]]  # by row, then by first position


def token_columns(spans: list[Span], width: int) -> NDArray[np.int32]:
    """[COLUMNS, width]. What the spans do not fill is padding."""
    sizes = [len(span.tokens) for span in spans]
    total = sum(sizes)
    columns = np.zeros((COLUMNS, width), np.int32)
    if spans:
        columns[0, :total] = [token for span in spans for token in span.tokens]
        shared = [(span.start, span.row, span.replay_floor, span.window_floor, span.held) for span in spans]
        columns[1:, :total] = np.repeat(shared, sizes, axis=0).T
        columns[1, :total] += np.arange(total) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return columns


def split_tail(spans: list[Span]) -> tuple[list[Span], list[int]]:
    """The parts of the spans that are at or past their replay floor, and those tokens' places in the batch."""
    tails, kept, stop = [], list[int](), 0
    for span in spans:
        stop += len(span.tokens)
        if count := span.tail_length:
            tails.append(span._replace(start=span.start + len(span.tokens) - count, tokens=span.tokens[-count:]))
            kept += range(stop - count, stop)
    return tails, kept


def output_places(spans: list[Span]) -> list[int]:
    """The last token of each span that samples, and then the scored tokens."""
    placed = list(zip(spans, accumulate((len(span.tokens) for span in spans), initial=0), strict=False))
    outputs = [first + len(span.tokens) - 1 for span, first in placed if span.samples]
    return outputs + [index for span, first in placed for index in range(first, first + span.scored)]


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
        self._newest = torch.zeros((2, rows + 1), dtype=torch.int32, device=device)  # token and position

    def add_blocks(self, entries: list[tuple[int, int, int, int]]) -> None:
        if entries:
            group, row, index, block = upload(self._device, np.array(entries, np.int32).T)[0]
            self._blocks[group, row, index] = block

    def set_newest(self, rows: Tensor, tokens: Tensor, positions: Tensor) -> None:
        self._newest[:, rows] = torch.stack([tokens, positions])

    def share_newest(self, process_group: ProcessGroup) -> None:
        """Only the first rank samples."""
        process_group.broadcast(self._newest)

    def batch(self, spans: list[Span], images: EncodedImages) -> Batch:
        """The batch for any mixture of chunks, with a tail if some tokens lie below their replay floor."""
        batch = self._plain_batch(spans, images)
        if all(span.start >= span.replay_floor for span in spans):
            return batch
        tails, kept = split_tail(spans)
        tail = self._plain_batch(tails, images)
        (tail_tokens,) = upload(self._device, np.array(kept, np.int32))
        return replace(batch, tail=tail, tail_tokens=tail_tokens, outputs=tail.outputs)

    def resolve(self, columns: Tensor) -> Tensor:
        """Fill in the tokens and positions that only the device knows."""
        newest = torch.where(columns[0] == ON_DEVICE, self._newest.index_select(1, columns[2]), columns[:2])
        return torch.cat([newest, columns[2:]])

    def batch_from_columns(
        self, columns: Tensor, count: int, query_starts: Tensor, outputs: Tensor, max_query: int, max_context: int
    ) -> Batch:
        """Device work only, so that a CUDA graph can hold it."""
        size = self._spec.block_tokens
        tokens, positions, rows, replay_floors, window_floors, held = columns
        blocks = self._blocks[:, rows, positions // size]
        slots = blocks.masked_fill(self._is_history & (positions < held), SCRATCH_BLOCK) * size + positions % size
        names = [group.name for group in self._spec.groups]
        return Batch(
            tokens=tokens[:count],
            positions=positions[:count],
            rows=rows[:count],
            query_starts=query_starts,
            max_query=max_query,
            max_context=max_context,
            block_tables=dict(zip(names, self._blocks, strict=True)),
            slots=dict(zip(names, slots.contiguous()[:, :count], strict=True)),
            replay_floors=replay_floors[:count],
            window_floors=window_floors[:count],
            outputs=outputs,
        )

    def _plain_batch(self, spans: list[Span], images: EncodedImages) -> Batch:
        sizes = [len(span.tokens) for span in spans]
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        placed = list(zip(spans, offsets.tolist(), strict=False))
        count = sum(sizes)
        columns, query_starts, wanted = upload(
            self._device, token_columns(spans, aligned(count)), offsets, np.array(output_places(spans), np.int32)
        )
        longest, max_context = max(sizes, default=0), max((s.start + len(s.tokens) for s in spans), default=0)
        batch = self.batch_from_columns(self.resolve(columns), count, query_starts, wanted, longest, max_context)
        runs = [run for span, first in placed if span.images for run in _image_runs(span, first, images[span.row])]
        return replace(batch, images=tuple(runs))


def _image_runs(span: Span, first: int, images: dict[int, Tensor]) -> list[ImageRun]:
    runs = []
    for start, vectors in images.items():
        position = max(start, span.start)
        if len(inside := vectors[position - start : span.start + len(span.tokens) - start]):
            runs.append(ImageRun(first + position - span.start, position, inside))
    return runs
