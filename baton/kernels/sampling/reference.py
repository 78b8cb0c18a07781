"""The reference in plain torch, which also serves on a CPU."""

import math

import torch
from torch import Tensor

from baton.kernels.sampling.tables import COUNT_SHIFT, IS_STOP, SamplingTables
from baton.kernels.splitmix import splitmix_torch


def draw_torch(logits: Tensor, outputs: Tensor, tables: SamplingTables, masks: Tensor, newest: Tensor) -> Tensor:
    live = outputs[:, 2].nonzero().flatten()
    inputs, positions, rows, depths = outputs[live, :4].long().T
    logits, positions = logits.index_select(0, live), positions + 1
    temperature, top_k, top_p, min_p = (
        column[rows] for column in (tables.temperature, tables.top_k, tables.top_p, tables.min_p)
    )
    for index in _where(tables.penalized[rows]):
        drafts = inputs[index + 1 - int(depths[index]) : index + 1]
        logits[index] = _penalize(logits[index], tables, int(rows[index]), drafts, int(positions[index]))
    for index in _where(tables.has_grammar[rows]):
        bits = masks[live[index], :, None] >> torch.arange(32, dtype=torch.int32, device=masks.device) & 1
        logits[index].masked_fill_(bits.flatten()[: logits.shape[1]] == 0, -math.inf)
    if some := _where((temperature > 0) & ((top_k > 0) | (top_p < 1))):
        logits[some] = truncate(logits[some], temperature[some], top_k[some], top_p[some])
    if some := _where((temperature > 0) & (min_p > 0)):
        logits[some] = drop_unlikely(logits[some], temperature[some], min_p[some])
    tokens = sample_torch(logits, temperature, tables.seeds[rows], positions)
    kept = _accept(outputs[live, :4].tolist(), tokens.tolist(), tables, newest)
    results = outputs.new_zeros((len(outputs), 2))
    return results.index_copy_(0, live, torch.stack([tokens, tokens.new_tensor(kept)], 1))


def _where(condition: Tensor) -> list[int]:
    return condition.nonzero().flatten().tolist()


def _penalize(logits: Tensor, tables: SamplingTables, row: int, drafts: Tensor, position: int) -> Tensor:
    """One output's logits, after its penalties, its biases and its minimum length."""
    drafts = drafts[drafts < len(logits)]
    usage = tables.usage[row].index_add(0, drafts, torch.full_like(drafts, 1 << COUNT_SHIFT, dtype=torch.int32))
    ids = usage.nonzero().flatten()
    usage, used, repetition = usage[ids], logits[ids], tables.repetition[row]
    counts = usage >> COUNT_SHIFT
    used = torch.where(usage > IS_STOP, torch.where(used > 0, used / repetition, used * repetition), used)
    used += tables.bias[row, ids] - (counts > 0) * (tables.presence[row] + counts * tables.frequency[row])
    if position < tables.first_stop[row]:
        used.masked_fill_(usage & IS_STOP != 0, -math.inf)
    return (logits + tables.bias[row]).index_copy_(0, ids, used)


def _accept(outputs: list[list[int]], drawn: list[int], tables: SamplingTables, newest: Tensor) -> list[bool]:
    """Whether each output is kept. Records the kept ones in `tables` and `newest`."""
    kept: list[bool] = []
    last: dict[int, tuple[int, int]] = {}
    penalized = tables.penalized.tolist()
    for index, (given, position, row, depth) in enumerate(outputs):
        kept.append(depth == 0 or (kept[-1] and given == drawn[index - 1]))
        if kept[-1]:
            last[row] = drawn[index], position + 1
            if penalized[row]:
                tables.usage[row, drawn[index]] += 1 << COUNT_SHIFT
    newest[list(last)] = newest.new_tensor(list(last.values())).view(-1, 2)
    return kept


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
