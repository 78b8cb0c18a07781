"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.indexer.top_k.operands import Scores


def top_k_torch(scores: Scores, k: int) -> Tensor:
    values = scores.masked()
    values = torch.nn.functional.pad(values, (0, max(0, k - values.shape[1])), value=-torch.inf)
    best = values.sort(dim=1, descending=True, stable=True).indices[:, :k].sort(dim=1).values.int()
    return torch.where(best < scores.lengths[:, None], best, -1)
