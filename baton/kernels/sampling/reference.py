"""The reference in plain torch, which also serves on a CPU."""

import math

import torch
from torch import Tensor

from baton.kernels.splitmix import splitmix_torch


def truncate(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """`logits`, with -inf for the tokens that top-k (0 keeps all) and then top-p drop. The best token always stays."""
    vocab = logits.shape[1]
    logits = _without_nan(logits)
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    last_rank = torch.where(top_k > 0, top_k.clamp(max=vocab), vocab).long()[:, None] - 1
    ranked = ranked.masked_fill(ranked < ranked.gather(1, last_rank), -math.inf)
    tempered = (ranked - ranked[:, :1]) / temperature.clamp(min=torch.finfo(torch.float32).tiny)[:, None]
    # In float64, so that a long tail is not lost and the order of summation hardly matters.
    mass = tempered.exp().cumsum(1, dtype=torch.float64)
    limit = torch.where(top_p < 1, top_p * mass[:, -1], math.inf)
    ranked[:, 1:].masked_fill_(mass[:, :-1] >= limit[:, None], -math.inf)
    return logits.scatter_(1, order, ranked)


def drop_unlikely(logits: Tensor, temperature: Tensor, min_p: Tensor) -> Tensor:
    """`logits`, with -inf for the tokens less than `min_p` times as likely as the best."""
    logits = _without_nan(logits)
    return logits.masked_fill_(logits < (logits.amax(1) + temperature * min_p.log())[:, None], -math.inf)


def sample_torch(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    scores = _without_nan(logits)
    # A few rows at a time: greedy rows need no noise, and the hash's temporaries stay in cache.
    for rows in temperature.nonzero().flatten().split(max(1, (1 << 16) // logits.shape[1])):
        heat = temperature[rows, None]
        noise = gumbel_noise(seeds[rows], positions[rows], logits.shape[1])
        scores[rows] = _without_nan(scores[rows] / heat.clamp(min=1) + noise * heat.clamp(max=1))
    return scores.argmax(1).int()


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """The float32 noise [N, vocab] that `sample` adds."""
    streams = splitmix_torch(splitmix_torch(0, seeds), positions)
    bits = splitmix_torch(streams[:, None], torch.arange(vocab, device=seeds.device))
    # Small uniforms make the large noise, because floats are dense near 0: the tail reaches 2**-49.
    uniform = ((bits & (2**48 - 1)).float() + 0.5) * 2.0**-48
    return uniform.clamp_(max=1 - 2.0**-24).neg_().log1p_().neg_().log_().neg_()


def _without_nan(scores: Tensor) -> Tensor:
    return scores.nan_to_num(-math.inf, math.inf, -math.inf)
