"""A step in which every sequence decodes: draft, share out the drafts to verify, and run them behind their anchors.

It is all device work of fixed shapes, so that a CUDA graph can hold it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from baton.engine.runner.tables import Tables, aligned
from baton.engine.sampling.sampler import Outputs, Round, Sampler
from baton.models.base import Drafter
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors


class DecodeStep:
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        drafter: Drafter | None,
        cache: CacheTensors,
        tables: Tables,
        sampler: Sampler,
        counting: Tensor,
    ) -> None:
        """`counting` is 0, 1, 2, ... past the most tokens in a step."""
        self._forward = forward
        self._drafter = drafter
        self._cache = cache
        self._tables = tables
        self._sampler = sampler
        self._counting = counting

    def __call__(self, columns: Tensor, size: int, width: int, max_context: int) -> Outputs:
        """Run `size` sequences, whose anchors are in `columns`, with `size * width` drafts between them."""
        columns = self._tables.resolve(columns)
        anchors = self._batch(columns, size, self._counting[: size + 1], 1, max_context)
        if not width:
            return Outputs(self._forward(anchors), anchors.rows, anchors.positions)
        assert self._drafter is not None
        drafts, confidence = self._drafter.draft(anchors, self._cache, self._sampler.chooser(anchors))
        counts = self._share_out(drafts, confidence, anchors.rows, width)
        starts = torch.cat([self._counting[:1], (counts + 1).cumsum(0, dtype=torch.int32)])

        count, longest = size * (1 + width), 1 + drafts.shape[1]
        places = self._counting[: aligned(count)].clamp(max=count - 1)
        owners = torch.searchsorted(starts[1:], places, right=True)
        depths = places - starts[owners]
        columns = columns[:, owners].contiguous()
        columns[0] = torch.cat([anchors.tokens[:, None], drafts], 1)[owners, depths]
        columns[1] += depths
        batch = replace(
            self._batch(columns, count, starts, longest, max_context), max_drafts=longest - 1, is_decode=True
        )
        return Outputs(self._forward(batch), batch.rows, batch.positions, Round(drafts, counts, starts[:-1]))

    def _share_out(self, drafts: Tensor, confidence: Tensor | None, rows: Tensor, width: int) -> Tensor:
        """How many of its drafts each sequence gets verified: those likeliest to survive, over the whole batch."""
        if confidence is None or width == drafts.shape[1]:
            return torch.full_like(rows, width)
        survival = confidence.float().nan_to_num().clamp(0, 1).cumprod(1).masked_fill(rows[:, None] == 0, -1)
        chosen = survival.flatten().topk(len(rows) * width, sorted=False).indices
        taken = torch.zeros(drafts.numel(), dtype=torch.int32, device=rows.device).index_fill(0, chosen, 1)
        return taken.view(drafts.shape).sum(1, dtype=torch.int32)

    def _batch(self, columns: Tensor, count: int, starts: Tensor, max_query: int, max_context: int) -> Batch:
        return self._tables.batch_from_columns(columns, count, starts, self._counting[:count], max_query, max_context)
