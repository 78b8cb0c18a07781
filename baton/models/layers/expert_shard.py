"""One rank's part of a layer's routed experts, and how the ranks' results are put together."""

import torch
from torch import Tensor

from baton.distributed.shards import expert_process_group, held_experts, shard_range
from baton.kernels.moe.exchange import RoutedTokens, pack_tokens, unpack_tokens
from baton.kernels.moe.routing import combine
from baton.models.base import ModelSource
from baton.models.quantization.method import RoutedExperts

# The experts' buffers have room for every pair, though a rank serves few. Taking all ranks' tokens in turns of this
# many bounds those buffers, and still leaves each expert enough tokens to hide the reading of its weights.
TOKENS_AT_ONCE = 16384


class ExpertShard:
    def __init__(self, source: ModelSource, count: int, inner: int, unit: int) -> None:
        """The weight format lets the `inner` width be cut at multiples of `unit`."""
        self._process_group = source.ranks.all
        self._gathers = source.ranks.has_own_tokens and self._process_group.communicates
        self.experts, self.inner = (
            held_experts(count, source.ranks),
            shard_range(inner, unit, expert_process_group(source.ranks)),
        )
        # The layer's expert count, or None if this rank serves every (token, expert) pair.
        self.among = count if self._gathers or len(self.experts) < count else None
        self.is_whole = self.among is None and not self._process_group.communicates
        # The experts that a router numbers from zero. Gathered tokens keep the layer's ids until they have arrived.
        self.numbered = None if self._gathers or self.among is None else self.experts

    def gather(self, tokens: RoutedTokens, rows: Tensor | None) -> Tensor | None:
        """All ranks' packed tokens, if each has its own. They must have the same number, and `rows` tells padding."""
        return self._process_group.all_gather(pack_tokens(tokens, rows)).flatten(0, 1) if self._gathers else None

    def mix(
        self, tokens: RoutedTokens, gathered: Tensor | None, experts: RoutedExperts, shared: Tensor | None
    ) -> Tensor:
        """The layer's output [T, D]. `shared` is this rank's term of any shared expert."""
        group = self._process_group
        if gathered is not None:
            turns = [self._serve(turn, tokens, experts) for turn in gathered.split(TOKENS_AT_ONCE)]
            terms = turns[0] if len(turns) == 1 else torch.cat(turns)
            return group.reduce_scatter(terms.unflatten(0, (group.size, -1)), shared)
        x, chosen, weights = tokens
        routed = experts(x, chosen, weights, self.among)
        return group.all_reduce(combine(routed, shared, None if self.among is None else chosen, len(self.experts)))

    def _serve(self, packed: Tensor, like: RoutedTokens, experts: RoutedExperts) -> Tensor:
        tokens = unpack_tokens(packed, like, self.experts)
        return combine(experts(*tokens, self.among), None, tokens.chosen, len(self.experts))
