"""Multi-token prediction: what every family's chained draft layer has in common.

The layer's cache row at position p is made from the hidden state of p - 1 and the token at p. So it depends on no later
token, and is shared, transferred and rolled back like any other. Position 0 has no such row: the layer must not attend
to what is stored there.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from baton.cache.spec import Field
from baton.models.base import Choose
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors

DEFAULT_DRAFTS = 3
DRAFTER_IS_OFF = "it belongs to a draft model, which this worker does not run"

# (one token of each sequence, what the depth before carries on, the cache) -> (what this one does, float32 logits).
# The first depth is given the hidden state before its token.
DraftLayer = Callable[[Batch, Any, CacheTensors], tuple[Any, Tensor]]


class LastHiddenStates:
    """Each token's last hidden state. Declare `field` in `group`, a shared window with a lookback of at least 1."""

    def __init__(self, group: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._group = group
        self.field = Field("mtp.hidden", shape, str(dtype).removeprefix("torch."))

    def store(self, hidden: Tensor, batch: Batch, cache: CacheTensors) -> None:
        cache[self.field.name].flatten(0, 1)[batch.slots[self._group]] = hidden

    def previous(self, batch: Batch, cache: CacheTensors) -> Tensor:
        """The state one position before each token, once this step's are stored. Position 0 gets its own."""
        size, positions = cache.spec.block_tokens, (batch.positions - 1).clamp(min=0)
        blocks = batch.block_tables[self._group][batch.rows, positions // size]
        return cache[self.field.name][blocks, positions % size]


class MtpDrafter:
    """Runs `layer` once for each draft. `Model.forward` later overwrites its rows, from the true hidden states."""

    def __init__(self, layer: DraftLayer, last_hidden: LastHiddenStates, tokens: int) -> None:
        self._layer, self._last_hidden = layer, last_hidden
        self.tokens = self.reach = tokens

    def draft(self, anchors: Batch, cache: CacheTensors, choose: Choose) -> tuple[Tensor, Tensor | None]:
        batch, carried = anchors, self._last_hidden.previous(anchors, cache)
        drafts: list[Tensor] = []
        for depth in range(self.tokens):
            if drafts:
                batch = advance_batch(batch, drafts[-1], cache.spec.block_tokens)
            carried, logits = self._layer(batch, carried, cache)
            drafts.append(choose(logits, depth))
        return torch.stack(drafts, 1), None


def advance_batch(batch: Batch, tokens: Tensor, block_tokens: int) -> Batch:
    """A batch of one token for each sequence, moved on to `tokens` at the next position, or the tables' last one."""
    limit = min(table.shape[1] for table in batch.block_tables.values()) * block_tokens
    positions = (batch.positions + 1).clamp(max=limit - 1)
    indices, offsets = positions // block_tokens, positions % block_tokens
    slots = {
        name: offsets.add(table[batch.rows, indices], alpha=block_tokens) for name, table in batch.block_tables.items()
    }
    return replace(
        batch, tokens=tokens, positions=positions, slots=slots, max_context=min(batch.max_context + 1, limit)
    )
