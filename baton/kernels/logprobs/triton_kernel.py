"""The Triton kernels and their launches. One sums up each tile of a row, and one reads only the tiles that lead."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sizes import cdiv, next_power_of_2

_TILE = tl.constexpr(2048)


def logprobs_triton(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    (count, vocab), logits = logits.shape, logits.contiguous()
    tiles = cdiv(vocab, _TILE.value)
    summaries, chosen, values = logits.new_empty(count, 2, tiles), logits.new_empty(count), logits.new_empty(count, top)
    ids = torch.empty_like(values, dtype=torch.int32)
    _summarize_kernel[count, tiles](logits, summaries, vocab)
    _pick_kernel[(count,)](
        logits, summaries, tokens.contiguous(), chosen, ids, values, top, vocab, tiles, next_power_of_2(tiles)
    )
    return chosen, ids, values


@triton.jit
def _load_tile(row: tl.tensor, tile: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    ids = tile * _TILE + tl.arange(0, _TILE)
    values = tl.load(row + ids, ids < VOCAB, float("-inf"))
    return ids, tl.where(values == values, values, float("-inf"))


# A row's alignment must not choose the kernel's layout, which sets the order of its sum.
@triton.jit(do_not_specialize=["logits"])
def _summarize_kernel(logits: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr) -> None:
    row, tile, tiles = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    _, values = _load_tile(logits + row * VOCAB, tile, VOCAB)
    peak = tl.max(values, 0)
    tl.store(summaries + 2 * row * tiles + tile, peak)
    tl.store(summaries + (2 * row + 1) * tiles + tile, tl.sum(tl.exp(values - tl.maximum(peak, -3e38)), 0))


@triton.jit(do_not_specialize=["logits", "tokens", "ids", "values", "top"])
def _pick_kernel(
    logits: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += row * VOCAB
    peaks = tl.load(summaries + 2 * row * TILES + tiles, tiles < TILES, float("-inf"))
    sums = tl.load(summaries + (2 * row + 1) * TILES + tiles, tiles < TILES, 0.0)
    peak = tl.max(peaks, 0)
    log_total = tl.log(tl.sum(sums * tl.exp(peaks - peak), 0))
    tl.store(chosen + row, tl.load(logits + tl.load(tokens + row)) - peak - log_total)
    # `peaks` become each tile's best logit that is not yet taken.
    last_logit, last_id = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    for rank in range(top):
        logit, tile = tl.max(peaks, 0, return_indices=True)
        own_ids, own = _load_tile(logits, tile, VOCAB)
        is_candidate = (own == logit) & ((own < last_logit) | (own_ids > last_id))
        last_logit, last_id = logit, tl.min(tl.where(is_candidate, own_ids, VOCAB - 1), 0)
        is_left = (own < logit) | ((own == logit) & (own_ids > last_id))
        peaks = tl.where(tiles == tile, tl.max(tl.where(is_left, own, float("-inf")), 0), peaks)
        tl.store(ids + row * top + rank, last_id)
        tl.store(values + row * top + rank, logit - peak - log_total)
