"""Puts images' vectors in the place of their tokens' embeddings."""

import torch
from torch import Tensor

from baton.models.batch import Batch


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
