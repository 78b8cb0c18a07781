"""An image's span of the prompt: the tower's vectors, row by row, between learnt markers."""

import torch
from torch import Tensor

from baton.images import Image
from baton.models.base import ModelSource
from baton.models.layers.vision import TowerConfig, VisionTower


class ImageSpans:
    def __init__(self, config: TowerConfig, source: ModelSource, hidden: int) -> None:
        self._tower = VisionTower(config, source, hidden)
        self._start, self._newline, self._end = (
            source.weights.read(f"image_{marker}", (hidden,), source.dtype, std=1)[None]
            for marker in ("start", "newline", "end")
        )

    def __call__(self, image: Image) -> Tensor:
        grid = self._tower(image)
        lines = torch.cat([grid, self._newline.expand(len(grid), 1, -1)], 1)
        span = torch.cat([self._start, lines.flatten(0, 1), self._end])
        if len(span) != image.length:
            raise ValueError(f"a {image.width}x{image.height} canvas takes {len(span)} positions, not {image.length}")
        return span
