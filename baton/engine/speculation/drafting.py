"""A step's first stage: draft for every stream, share out the drafts to verify, and write them into the inputs."""

import torch
from torch import Tensor

from baton.engine.runner.inputs import BATCH, DEPTH, INDEX, POSITION, START, TOKEN
from baton.engine.runner.tables import Tables, entries_for
from baton.engine.sampling.sampler import Sampler
from baton.engine.scheduler.buckets import Bucket, aligned
from baton.models.base import Drafter
from baton.models.cache_tensors import CacheTensors


class Drafting:
    def __init__(self, drafter: Drafter, tables: Tables, sampler: Sampler, most_tokens: int) -> None:
        self.drafter = drafter
        self._tables = tables
        self._sampler = sampler
        self._counting = torch.arange(aligned(most_tokens + 1), dtype=torch.int32, device=tables.inputs.device)

    def write_drafts(self, cache: CacheTensors, streams: int, width: int, context: int) -> None:
        """The host left `width` places for each stream. They are redistributed among the streams by confidence."""
        inputs, counting, count = self._tables.inputs, self._counting, streams * (1 + width)
        bucket = Bucket(streams, context, None, streams, streams, max_query=1, is_decode=True)
        numbers = counting[: entries_for(bucket)]
        entries = inputs[:, BATCH].index_select(0, numbers.clamp(max=streams - 1) * (1 + width))
        self._tables.resolve(entries)
        columns = entries.T.contiguous()
        columns[START] = numbers
        anchors = self._tables.batch_of(columns, bucket, counting[:streams])
        drafts, confidence = self.drafter.draft(anchors, cache, self._sampler.chooser(anchors))

        stops = (_share_out(drafts, confidence, anchors.rows, width) + 1).cumsum(0, dtype=torch.int32)
        inputs[1 : streams + 1, :, START] = stops[:, None]
        owners = torch.searchsorted(stops, counting[:count], right=True)
        depths = counting[:count] - inputs[:, BATCH, START][owners]
        entries = entries[owners, :INDEX]
        entries[:, TOKEN] = torch.cat([anchors.tokens[:, None], drafts], 1)[owners, depths]
        entries[:, POSITION] += depths
        entries[:, DEPTH] = depths
        inputs[:count, :, :INDEX] = entries[:, None]


def _share_out(drafts: Tensor, confidence: Tensor | None, rows: Tensor, width: int) -> Tensor:
    """How many of its drafts each stream gets verified: those likeliest to survive, over the whole batch."""
    if confidence is None or width == drafts.shape[1]:
        return torch.full_like(rows, width)
    survival = confidence.float().nan_to_num().clamp(0, 1).cumprod(1).masked_fill(rows[:, None] == 0, -1)
    chosen = survival.flatten().topk(len(rows) * width, sorted=False).indices
    taken = torch.zeros(drafts.numel(), dtype=torch.int32, device=rows.device).index_fill(0, chosen, 1)
    return taken.view(drafts.shape).sum(1, dtype=torch.int32)
