"""Applies on the device what steering worked out on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from baton.engine.runner.copies import upload
from baton.engine.sampling.grammar import Nudge


def apply_nudges(logits: Tensor, nudges: list[tuple[int, Nudge, float]]) -> Tensor:
    """A changed copy of `logits`. Each nudge comes with its row and its repetition penalty."""
    logits, vocab = logits.clone(), logits.shape[1]
    repeated = [(row * vocab + t, penalty) for row, nudge, penalty in nudges for t in nudge.repeated if t < vocab]
    if repeated:
        places, penalties = _upload_pairs(logits, repeated)
        values = logits.view(-1)[places]
        logits.view(-1)[places] = torch.where(values > 0, values / penalties, values * penalties)
    if added := [(row * vocab + token, amount) for row, nudge, _ in nudges for token, amount in nudge.added.items()]:
        places, amounts = _upload_pairs(logits, added)
        logits.view(-1)[places] += amounts
    if masks := {row: np.frombuffer(nudge.allowed, np.uint8) for row, nudge, _ in nudges if nudge.allowed}:
        rows, bits = upload(logits.device, np.array(list(masks), np.int64), np.stack(list(masks.values())))
        allowed = (bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill(allowed[:, :vocab] == 0, -math.inf)
    return logits


def _upload_pairs(logits: Tensor, pairs: list[tuple[int, float]]) -> list[Tensor]:
    places, values = zip(*pairs, strict=True)
    return upload(logits.device, np.array(places, np.int64), np.array(values, np.float32))
