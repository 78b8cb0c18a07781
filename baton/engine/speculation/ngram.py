"""Drafts for any model: what followed the last few tokens when they last occurred."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner.copies import upload
from baton.models.base import Choose
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors

_REMEMBERED_TOKENS = 16384
# By the length of the match. They only rank one sequence's drafts against another's.
_CONFIDENCE = (0.0, 0.2, 0.4, 0.6, 0.8)


class NgramDrafter:
    """Keeps a ring of each row's latest tokens on the device, so that drafting never waits for the host."""

    reach = 0

    def __init__(self, tokens: int, rows: int, max_length: int, vocab_size: int, device: torch.device) -> None:
        self.tokens = tokens
        self._vocab_size = vocab_size
        span = min(max_length, _REMEMBERED_TOKENS)
        self._size = span + len(_CONFIDENCE) + tokens  # rejected drafts overwrite the oldest places
        self._ring = torch.zeros((rows + 1, self._size), dtype=torch.int32, device=device)
        self._distances = torch.arange(span + len(_CONFIDENCE), device=device)
        self._confidence = torch.tensor(_CONFIDENCE, device=device)

    def start(self, row: int, tokens: Sequence[int]) -> None:
        latest = tokens[-self._size :]
        ring = np.zeros(self._size, np.int32)
        ring[np.arange(len(tokens) - len(latest), len(tokens)) % self._size] = latest
        self._ring[row] = upload(self._ring.device, ring)[0]

    def record(self, batch: Batch) -> None:
        self._ring[batch.rows, batch.positions % self._size] = batch.tokens

    def draft(self, anchors: Batch, cache: CacheTensors, choose: Choose) -> tuple[Tensor, Tensor]:
        self.record(anchors)
        positions = anchors.positions[:, None] - self._distances
        back = self._ring[anchors.rows[:, None], positions % self._size].masked_fill(positions < 0, -1)  # newest first
        longest = len(_CONFIDENCE) - 1
        equal = back[:, 1:].unfold(1, longest, 1) == back[:, None, :longest]
        lengths, places = equal.int().cumprod(2).sum(2).max(1)  # the first of equals, so the most recent
        period = places[:, None] + 1  # drafts that catch up with the anchor repeat
        drafts = back.gather(1, period - 1 - self._distances[: self.tokens] % period)
        # A prompt's image positions may have ids past the vocabulary.
        return drafts.clamp(0, self._vocab_size - 1), self._confidence[lengths, None].expand(-1, self.tokens)
