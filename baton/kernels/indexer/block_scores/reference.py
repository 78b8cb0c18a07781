"""The reference in plain torch, which also serves on a CPU."""

import torch

from baton.kernels.indexer.top_k import Scores
from baton.kernels.sizes import cdiv


def block_scores_torch(scores: Scores, block: int) -> Scores:
    tokens, width = scores.values.shape
    blocks = Scores.empty(tokens, cdiv(width, block), scores.values.device)
    values = torch.nn.functional.pad(scores.masked(), (0, blocks.values.shape[1] * block - width), value=-torch.inf)
    lengths = (scores.lengths + block - 1) // block
    last = torch.arange(blocks.values.shape[1], device=values.device) == lengths[:, None] - 1
    return Scores(values.unflatten(1, (-1, block)).amax(2).masked_fill(last, torch.inf), lengths)
