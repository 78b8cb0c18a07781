"""Gumbel-max sampling whose noise depends on (seed, position, token id) alone, and top-k and top-p truncation.

A token's score is logit / max(T, 1) + noise * min(T, 1). That orders tokens as logit / T + noise does, but cannot
overflow, and is the logit itself at T = 0.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dispatch
from baton.kernels.sizes import cdiv, next_power_of_2
from baton.kernels.splitmix import splitmix, splitmix_torch

_TILE_TOKENS = 2048


def sample(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One int32 token for each row of float32 `logits` [N, V]. The lowest id wins a tie, and NaN counts as -inf."""
    return (sample_triton if dispatch.runs_triton(logits) else sample_torch)(logits, temperature, seeds, positions)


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


def sample_triton(logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    count, vocab = logits.shape
    tiles = cdiv(vocab, _TILE_TOKENS)
    scores = logits.new_empty(count, tiles)
    candidates = logits.new_empty(count, tiles, dtype=torch.int32)
    tokens = logits.new_empty(count, dtype=torch.int32)
    _best_of_tile_kernel[(count, tiles)](
        logits.contiguous(),
        temperature.contiguous(),
        seeds.contiguous(),
        positions.contiguous(),
        scores,
        candidates,
        VOCAB=vocab,
        TILE=_TILE_TOKENS,
        num_warps=8,
    )
    _best_of_row_kernel[(count,)](scores, candidates, tokens, TILES=tiles, LANES=next_power_of_2(tiles), num_warps=1)
    return tokens


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = splitmix(splitmix(splitmix(0, seed), position), ids)
    uniform = tl.minimum(((bits & (2**48 - 1)).to(tl.float32) + 0.5) * 2.0**-48, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 2.0**-4, series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["temperature", "seeds", "positions"])
def _best_of_tile_kernel(
    logits: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    candidates: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * TILE
    ids = first + tl.arange(0, TILE)
    scores = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    heat = tl.load(temperature + row)
    if heat > 0:
        noise = _gumbel(tl.load(seeds + row), tl.load(positions + row), ids)
        scores = scores / tl.maximum(heat, 1.0) + noise * tl.minimum(heat, 1.0)
    best, lane = tl.max(tl.where(scores == scores, scores, float("-inf")), 0, return_indices=True)
    place = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + place, best)
    tl.store(candidates + place, first + lane)


@triton.jit
def _best_of_row_kernel(
    best_scores: tl.tensor, candidates: tl.tensor, tokens: tl.tensor, TILES: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    tiles = tl.arange(0, LANES)
    scores = tl.load(best_scores + row * TILES + tiles, tiles < TILES, float("-inf"))
    tl.store(tokens + row, tl.load(candidates + row * TILES + tl.argmax(scores, 0)))
