"""An image's span of the prompt: the tower's vectors, row by row, between learnt markers."""

import torch
from torch import Tensor

from baton.images import Image
from baton.models.base import ModelSource
from baton.models.batch import Batch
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


def place_images(embeddings: Tensor, batch: Batch) -> Tensor | None:
    """Overwrite the embeddings of image positions. Returns which those are, as bool [T], or None if there are none.

    Token ids cannot tell: an image token that the model generated is text.
    """
    if not batch.images:
        return None
    in_image = embeddings.new_zeros(len(embeddings), dtype=torch.bool)
    for run in batch.images:
        span = slice(run.first, run.first + len(run.vectors))
        embeddings[span] = run.vectors
        in_image[span].fill_(True)
    return in_image
