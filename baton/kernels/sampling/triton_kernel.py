"""The Triton kernels and their launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sizes import cdiv, next_power_of_2
from baton.kernels.splitmix import splitmix

_TILE_TOKENS = 2048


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
