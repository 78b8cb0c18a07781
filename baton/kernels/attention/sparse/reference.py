"""The reference in plain torch, which also serves on a CPU."""

import math

import torch
from torch import Tensor

from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.kv_cache.tail_rotation import rotate_tail_torch

_REFERENCE_ELEMENTS = 1 << 20


def sparse_attention_torch(
    queries: Tensor,
    sinks: Tensor,
    rotary: Tensor,
    positions: Tensor,
    window: Listed,
    history: Listed | Paged | None,
    *,
    query_eps: float | None = None,
) -> Tensor:
    tokens, _, width = queries.shape
    lists = [Listed(each.rows, each.all_slots()) for each in (window, history) if each is not None]
    rotated = rotate_tail_torch(queries, rotary, positions).to(queries.dtype).float() / math.sqrt(width)
    if query_eps is not None:
        rotated *= torch.rsqrt(queries.float().square().mean(2, keepdim=True) + query_eps)
    # Neighbouring tokens list mostly the same rows, so each is unpacked once.
    distinct = [listed.slots.unique(return_inverse=True) for listed in lists]
    unpacked = torch.cat([listed.rows.read(slots) for listed, (slots, _) in zip(lists, distinct, strict=True)])
    picks = torch.cat([inverse + i * len(distinct[0][0]) for i, (_, inverse) in enumerate(distinct)], 1)
    absent = torch.cat([listed.slots for listed in lists], 1)[:, None] < 0
    outputs = torch.empty_like(rotated)
    step = max(1, _REFERENCE_ELEMENTS // (picks.shape[1] * width))
    for first in range(0, tokens, step):
        part = slice(first, first + step)
        rows = torch.nn.functional.embedding(picks[part], unpacked)
        logits = (rotated[part] @ rows.mT).masked_fill_(absent[part], -torch.inf)
        with_sinks = torch.cat([logits, sinks[:, None].expand(len(logits), -1, 1)], 2)
        outputs[part] = with_sinks.softmax(2)[..., :-1] @ rows
    return rotate_tail_torch(outputs, rotary, positions, inverse=True).to(queries.dtype)
