"""One rank's part of a layer's routed experts, and how the ranks' results are put together."""

from collections.abc import Callable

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
        # Global expert id -> local id. Experts held elsewhere map past the last local one.
        ids = [self.experts.index(each) if each in self.experts else len(self.experts) for each in range(count)]
        self._local_ids = torch.tensor(ids, dtype=torch.int32, device=source.device)

    def mix(
        self, tokens: RoutedTokens, rows: Tensor | None, experts: RoutedExperts, shared: Callable[[], Tensor | None]
    ) -> Tensor:
        """The layer's output [T, D]. `shared`, called last, gives this rank's term of any shared expert.

        Ranks that have tokens of their own must all have the same number. `rows` tells padding, as in `pack_tokens`.
        """
        group = self._process_group
        if self._gathers:
            gathered = group.all_gather(pack_tokens(tokens, rows)).flatten(0, 1)
            turns = [self._serve(turn, tokens, experts) for turn in gathered.split(TOKENS_AT_ONCE)]
            terms = turns[0] if len(turns) == 1 else torch.cat(turns)
            return group.reduce_scatter(terms.unflatten(0, (group.size, -1)), shared)
        x, chosen, weights = tokens
        if self.among is not None:
            chosen = self._local_ids.index_select(0, chosen.flatten()).view_as(chosen)
        routed = experts(x, chosen, weights, self.among)
        return group.all_reduce(combine(routed, shared(), None if self.among is None else chosen, len(self.experts)))

    def _serve(self, packed: Tensor, like: RoutedTokens, experts: RoutedExperts) -> Tensor:
        tokens = unpack_tokens(packed, like, self.experts)
        return combine(experts(*tokens, self.among), None, tokens.chosen, len(self.experts))
