"""Paged attention in plain torch, which also serves on a CPU: gather the pages, then call fused attention."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.attention.paged.operands import Gather, PagedSequences

# Decodes share a call until their padded keys reach this count, so that the gathered copy stays in the CPU's cache.
_GATHER_KEYS = 2048


def paged_attention_torch(
    queries: Tensor, keys: Tensor, values: Tensor, sequences: PagedSequences, sinks: Tensor | None = None
) -> Tensor:
    if sequences.gathers is None:
        sequences.gathers = _plan(sequences, keys.shape[1], queries.dtype)
    kv_heads, head_dim = keys.shape[2:]
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    out = queries.new_empty(queries.shape)
    for tokens, slots, bias in sequences.gathers:
        count = len(slots)
        q = queries.index_select(0, tokens)
        k = keys.index_select(0, slots.view(-1)).to(q.dtype).view(count, -1, kv_heads, head_dim).transpose(1, 2)
        v = values.index_select(0, slots.view(-1)).to(q.dtype).view(count, -1, kv_heads, head_dim).transpose(1, 2)
        if len(tokens) == count:
            # A group's heads stand in as queries of one head, so each key is read once.
            mixed = _attend(q.view(count, kv_heads, -1, head_dim), k, v, bias, sinks).flatten(1, 2)
        else:
            mixed = _attend(q.transpose(0, 1)[None], k, v, bias, sinks)[0].transpose(0, 1)
        out.index_copy_(0, tokens, mixed)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None, enable_gqa=True)
    # The sink is one more key, with a value of zero. Its logit comes from a channel that no other key has.
    scale = q.shape[3] ** -0.5
    wide = torch.cat([q.float(), (sinks / scale).view(q.shape[1], -1, 1).expand(*q.shape[:3], 1)], 3)
    k, v = (F.pad(part.float(), (0, 1, 0, 1)) for part in (k, v))
    k[:, :, -1, -1] = 1
    if bias is None:
        bias = wide.new_full((q.shape[2], q.shape[2]), -math.inf).triu(1)
    mixed = F.scaled_dot_product_attention(wide, k, v, F.pad(bias.float(), (0, 1)), scale=scale, enable_gqa=True)
    return mixed[..., :-1].to(q.dtype)


def _plan(sequences: PagedSequences, block_tokens: int, dtype: torch.dtype) -> list[Gather]:
    positions = sequences.positions.tolist()
    spans = [range(*bounds) for bounds in itertools.pairwise(sequences.query_starts.tolist())]
    calls = [[span] for span in spans if len(span) > 1]
    decodes = sorted((span for span in spans if len(span) == 1), key=lambda span: -positions[span[0]])
    while decodes:
        count = max(1, _GATHER_KEYS // (sequences.window or positions[decodes[0][0]] + 1))
        calls.append(decodes[:count])
        decodes = decodes[count:]
    return [_gather(sequences, call, block_tokens, dtype) for call in calls]


def _gather(sequences: PagedSequences, spans: list[range], block_tokens: int, dtype: torch.dtype) -> Gather:
    tokens = torch.tensor(spans, device=sequences.positions.device)
    query_positions = sequences.positions[tokens]
    window = sequences.window or int(query_positions.max()) + 1
    firsts = (query_positions[:, :1] - window + 1).clamp(min=0)
    key_positions = firsts + torch.arange(int((query_positions - firsts).max()) + 1, device=tokens.device)
    # Padding repeats a sequence's last key, because a mask does not hide NaN.
    read = key_positions.minimum(query_positions[:, -1:])
    blocks = sequences.block_table[sequences.rows[tokens[:, :1]], read // block_tokens]
    slots = blocks.long() * block_tokens + read % block_tokens
    if 1 < tokens.shape[1] <= window and query_positions[0, 0] == 0:
        return Gather(tokens.flatten(), slots, None)
    key_positions, query_positions = key_positions[:, None, None], query_positions[:, None, :, None]
    hidden = (key_positions > query_positions) | (key_positions <= query_positions - window)
    if sequences.skips_first:
        hidden |= (key_positions == 0) & (query_positions > 0)
    return Gather(tokens.flatten(), slots, torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf))
