"""The reference in plain torch, which also serves on a CPU."""

import torch
from torch import Tensor

from baton.kernels.attention.attended_rows import Listed, Paged
from baton.kernels.attention.latent.operands import Queries
from baton.kernels.kv_cache.row_formats import Rows
from baton.kernels.kv_cache.tail_rotation import rotate_tail_torch

_REFERENCE_ELEMENTS = 1 << 20


def latent_attention_torch(queries: Queries, latents: Listed | Paged, keys: Tensor | None) -> Tensor:
    latent, turning, rotary, positions, scale = queries
    slots = latents.all_slots()
    slots = slots.masked_fill(torch.arange(slots.shape[1], device=slots.device) > positions[:, None], -1)
    distinct, picks = slots.unique(return_inverse=True)
    whole, unpacked = latent, latents.rows.read(distinct)
    if rotary is not None and keys is not None:
        whole = torch.cat([latent, rotate_tail_torch(turning, rotary, positions).to(latent.dtype)], 2)
        unpacked = torch.cat([unpacked, Rows(keys).read(distinct)], 1)
    whole = whole.float() * scale
    outputs = torch.empty_like(latent)
    step = max(1, _REFERENCE_ELEMENTS // (slots.shape[1] * whole.shape[2]))
    for first in range(0, len(whole), step):
        part = slice(first, first + step)
        rows = torch.nn.functional.embedding(picks[part], unpacked)
        logits = (whole[part] @ rows.mT).masked_fill_(slots[part, None] < 0, -1e30)
        outputs[part] = logits.softmax(2) @ rows[..., : latent.shape[2]]
    return outputs
