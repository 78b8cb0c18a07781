"""The Triton kernels and their launches.

`draw` takes three launches whatever the options: one scores each tile of each output, one replaces the best token of
the outputs that are truncated, and one picks the best tile and accepts drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import dependent_launch
from baton.kernels.dependent_launch import await_inputs
from baton.kernels.sampling.scores import ONE_COUNT, penalize, perturb
from baton.kernels.sampling.tables import SamplingTables
from baton.kernels.sampling.truncation import GROUP, SUMMARIES, summarize_groups, truncated_token
from baton.kernels.sizes import cdiv, next_power_of_2

_TILE_TOKENS = 2048
_DEPTHS = tl.constexpr(8)
# The columns of `outputs`.
_INPUT, _POSITION, _ROW, _DEPTH = (tl.constexpr(column) for column in range(4))
# One compiled variant serves every alignment and stride of these arguments.
_OUTPUTS = ["outputs", "stride"]
_TRUNCATION = ["temperature", "seeds", "top_k", "top_p", "min_p"]
_PENALTIES = ["penalized", "repetition", "presence", "frequency", "first_stop"]


def draw_triton(logits: Tensor, outputs: Tensor, tables: SamplingTables, masks: Tensor, newest: Tensor) -> Tensor:
    count, vocab = logits.shape
    tiles = cdiv(vocab, _TILE_TOKENS)
    group_count = tiles * _TILE_TOKENS // GROUP.value
    best_scores = logits.new_empty(count, tiles)
    candidates = outputs.new_empty(count, tiles)
    results = outputs.new_empty(count, 2)
    # Only truncated outputs touch these three.
    processed = logits.new_empty(count, tiles * _TILE_TOKENS)
    summaries = logits.new_empty(count, SUMMARIES.value, group_count)
    groups = outputs.new_empty(count, group_count)

    shared = (outputs, outputs.stride(0), best_scores, candidates)
    truncation = (tables.temperature, tables.seeds, tables.top_k, tables.top_p, tables.min_p, processed, summaries)
    early = dependent_launch.supported(logits.device)
    launch = {"USE_PDL": early, "launch_pdl": early}
    _score_tile_kernel[(count, tiles)](
        *shared,
        *truncation,
        logits.contiguous(),
        tables.penalized,
        tables.repetition,
        tables.presence,
        tables.frequency,
        tables.first_stop,
        tables.usage,
        tables.bias,
        tables.has_grammar,
        masks,
        masks.stride(0),
        VOCAB=vocab,
        GROUPS=group_count,
        TILE=_TILE_TOKENS,
        num_warps=4,
        maxnreg=96,  # greedy outputs wait on memory, so their speed follows how many programs fit on a multiprocessor
        **launch,
    )
    _truncate_kernel[(count,)](
        *shared,
        *truncation,
        groups,
        TILES=tiles,
        GROUPS=group_count,
        LANES=next_power_of_2(group_count),
        num_warps=16,
        **launch,
    )
    _accept_kernel[(count,)](
        *shared,
        tables.penalized,
        tables.usage,
        newest,
        results,
        VOCAB=vocab,
        TILES=tiles,
        LANES=next_power_of_2(tiles),
        num_warps=1,
        **launch,
    )
    return results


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
def _is_truncated(
    row: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor
) -> tl.tensor:
    drops_tokens = (tl.load(top_k + row) > 0) | (tl.load(top_p + row) < 1) | (tl.load(min_p + row) > 0)
    return drops_tokens & (tl.load(temperature + row) > 0)


@triton.jit(do_not_specialize=[*_OUTPUTS, *_TRUNCATION, *_PENALTIES, "has_grammar", "masks", "mask_stride"])
def _score_tile_kernel(
    outputs: tl.tensor,
    stride: tl.tensor,
    best_scores: tl.tensor,
    candidates: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    processed: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    penalized: tl.tensor,
    repetition: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    first_stop: tl.tensor,
    usage: tl.tensor,
    bias: tl.tensor,
    has_grammar: tl.tensor,
    masks: tl.tensor,
    mask_stride: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    output = tl.program_id(0).to(tl.int64)
    columns = outputs + output * stride
    row = tl.load(columns + _ROW).to(tl.int64)
    if row == 0:
        return
    first = tl.program_id(1) * TILE
    ids = first + tl.arange(0, TILE)
    inside = ids < VOCAB
    values = tl.load(logits + output * VOCAB + ids, inside, float("-inf"))
    # Loaded before any branch, so that their latency overlaps the logits'.
    position = tl.load(columns + _POSITION) + 1
    heat = tl.load(temperature + row)
    is_penalized = tl.load(penalized + row) != 0
    is_masked = tl.load(has_grammar + row) != 0

    if is_penalized:
        used = tl.load(usage + row * VOCAB + ids, inside, 0)
        biases = tl.load(bias + row * VOCAB + ids, inside, 0.0)
        for back in range(tl.load(columns + _DEPTH)):
            used += tl.where(ids == tl.load(columns - back * stride + _INPUT), ONE_COUNT, 0)
        bars_stops = position < tl.load(first_stop + row)
        values = penalize(
            values,
            used,
            biases,
            tl.load(repetition + row),
            tl.load(presence + row),
            tl.load(frequency + row),
            bars_stops,
        )
    if is_masked:
        word_ids = first // 32 + tl.arange(0, TILE // 32)[:, None]
        words = tl.load(masks + output * mask_stride + word_ids, word_ids * 32 < VOCAB, 0)
        allowed = (words >> tl.arange(0, 32)[None, :]) & 1
        values = tl.where(tl.reshape(allowed, (TILE,)) != 0, values, float("-inf"))
    values = tl.where(values == values, values, float("-inf"))

    place = output * tl.num_programs(1) + tl.program_id(1)
    if heat > 0:
        is_truncated = _is_truncated(row, temperature, top_k, top_p, min_p)
        perturbed = perturb(values, heat, tl.load(seeds + row), position, ids)
        if is_truncated:
            tl.store(processed + place * TILE + tl.arange(0, TILE), values)
            summarize_groups(
                summaries + output * (SUMMARIES * GROUPS) + first // GROUP, values, perturbed, GROUPS, TILE
            )
        values = perturbed
    best, lane = tl.max(values, 0, return_indices=True)
    tl.store(best_scores + place, best)
    tl.store(candidates + place, first + lane)


@triton.jit(do_not_specialize=[*_OUTPUTS, *_TRUNCATION])
def _truncate_kernel(
    outputs: tl.tensor,
    stride: tl.tensor,
    best_scores: tl.tensor,
    candidates: tl.tensor,
    temperature: tl.tensor,
    seeds: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    processed: tl.tensor,
    summaries: tl.tensor,
    groups: tl.tensor,
    TILES: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    output = tl.program_id(0).to(tl.int64)
    row = tl.load(outputs + output * stride + _ROW)
    if _is_truncated(row, temperature, top_k, top_p, min_p):  # never for padding, whose temperature is 0
        token = truncated_token(
            processed + output * (GROUPS * GROUP),
            summaries + output * (SUMMARIES * GROUPS),
            groups + output * GROUPS,
            tl.load(temperature + row),
            tl.load(seeds + row),
            tl.load(outputs + output * stride + _POSITION) + 1,
            tl.load(top_k + row).to(tl.int32),
            tl.load(top_p + row),
            tl.load(min_p + row),
            GROUPS,
            LANES,
        )
        # The first tile wins ties, so no other can beat this entry.
        tl.store(best_scores + output * TILES, float("inf"))
        tl.store(candidates + output * TILES, token)


@triton.jit(do_not_specialize=[*_OUTPUTS, "penalized", "newest"])
def _accept_kernel(
    outputs: tl.tensor,
    stride: tl.tensor,
    best_scores: tl.tensor,
    candidates: tl.tensor,
    penalized: tl.tensor,
    usage: tl.tensor,
    newest: tl.tensor,
    results: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    LANES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    output = tl.program_id(0).to(tl.int64)
    columns = outputs + output * stride
    row = tl.load(columns + _ROW).to(tl.int64)
    if row == 0:
        tl.store(results + output * 2 + tl.arange(0, 2), 0)
        return
    # Programs cannot wait for each other, so each works out the tokens of its sequence's earlier outputs again.
    back = tl.arange(0, _DEPTHS)
    own = back <= tl.load(columns + _DEPTH)
    tiles = tl.arange(0, LANES)[None, :]
    starts = (output - back) * TILES
    tile_scores = tl.load(best_scores + starts[:, None] + tiles, own[:, None] & (tiles < TILES), float("-inf"))
    drawn = tl.load(candidates + starts + tl.argmax(tile_scores, 1), own, 0)
    earlier = own & (back > 0)
    drafts = tl.load(columns - (back - 1) * stride + _INPUT, earlier, 0)
    kept = tl.sum((earlier & (drafts != drawn)).to(tl.int32), 0) == 0
    token = tl.sum(tl.where(back == 0, drawn, 0), 0)
    tl.store(results + output * 2, token)
    tl.store(results + output * 2 + 1, kept.to(tl.int32))

    if kept:
        if tl.load(penalized + row) != 0:
            tl.atomic_add(usage + row * VOCAB + token, ONE_COUNT, sem="relaxed")
        has_next = output + 1 < tl.num_programs(0)
        next_row = tl.load(columns + stride + _ROW, has_next, 0)
        next_input = tl.load(columns + stride + _INPUT, has_next, 0)
        if (next_row != row) | (next_input != token):
            tl.store(newest + row * 2, token)
            tl.store(newest + row * 2 + 1, tl.load(columns + _POSITION) + 1)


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
        scores = perturb(scores, heat, tl.load(seeds + row), tl.load(positions + row), ids)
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
