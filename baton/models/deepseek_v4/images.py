"""An image's block of the prompt, and what the positions in it see.

A block is leading pads, then a span: a start marker, the body and an end marker. The body begins and ends on the
boundary of a compressed group.
"""

import torch
from torch import Tensor

from baton.images import Image
from baton.kernels.kv_cache.slot_lists import span_slots
from baton.models.base import ModelSource
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.deepseek.attention import AttentionState
from baton.models.deepseek.cached_rows import pages
from baton.models.deepseek_v4.cache_layout import WINDOW
from baton.models.deepseek_v4.config import INDEXED_RATIO, V4Config
from baton.models.layers.vision import TowerConfig, VisionTower


class ImageBlocks:
    def __init__(self, config: TowerConfig, source: ModelSource, hidden: int) -> None:
        self._tower = VisionTower(config, source, hidden)
        self._start, self._pad, self._newline, self._end = (
            source.weights.read(f"image_{marker}", (hidden,), source.dtype, std=1)[None]
            for marker in ("start", "pad", "newline", "end")
        )

    def __call__(self, image: Image) -> Tensor:
        grid = self._tower(image)
        lines = torch.cat([grid, self._newline.expand(len(grid), 1, -1)], 1)
        lines = torch.cat([lines, self._pad.expand(len(lines) % 2, lines.shape[1], -1)])
        body = lines.unflatten(0, (-1, 2)).transpose(1, 2).flatten(0, 2)  # two rows at a time, column by column
        leading, trailing = (self._pad.expand(count, -1) for count in (_pads(image.start), -len(body) % INDEXED_RATIO))
        block = torch.cat([leading, self._start, body, trailing, self._end])
        if len(block) != image.length:
            raise ValueError(f"a {image.width}x{image.height} canvas takes {len(block)} positions, not {image.length}")
        return block


def visible_windows(config: V4Config, batch: Batch, cache: CacheTensors) -> AttentionState:
    """Widens the window of each token in a span to all of that span. Without images, windows are the plain ones."""
    if not batch.images:
        return AttentionState()
    firsts, lasts = (batch.positions - (config.sliding_window - 1)).clamp(min=0), batch.positions.clone()
    for run in batch.images:
        pads = _pads(run.position)
        span = slice(run.first + pads, run.first + len(run.vectors))
        firsts[span].clamp_(max=run.position + pads)
        lasts[span].fill_(run.position + len(run.vectors) - 1)
    width = config.sliding_window + config.vision_max_n_token
    return AttentionState({WINDOW: span_slots(pages(batch, cache, WINDOW), firsts, lasts, width)}, ended=True)


def _pads(block_start: int) -> int:
    return INDEXED_RATIO - 1 - block_start % INDEXED_RATIO
