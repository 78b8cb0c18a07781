"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor


def logprobs_torch(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    every = logits.log_softmax(1)
    # topk leaves the order of ties open. Integers that order as the logits do have room for the id below them.
    bits = (logits + 0.0).view(torch.int32).long()
    ranks = (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | torch.arange(logits.shape[1], 0, -1, device=logits.device)
    ids = ranks.topk(top).indices
    return every.gather(1, tokens[:, None].long())[:, 0], ids.int(), every.gather(1, ids)
