"""One rank's part of a layer's routed experts, and how the ranks' results are put together."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.distributed.shards import expert_process_group, held_experts, shard_range
from baton.kernels.moe.routing import combine
from baton.models.base import ModelSource

# (rows [T, D], local ids and weights [T, top_k]) -> each pair's weighted output [T, top_k, D]
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class ExpertShard:
    def __init__(self, source: ModelSource, count: int, inner: int, unit: int) -> None:
        """The weight format lets the `inner` width be cut at multiples of `unit`."""
        self._process_group = source.ranks.all
        self._gathers = source.ranks.attention_dp and self._process_group.devices is not None
        self.experts, self.inner = (
            held_experts(count, source.ranks),
            shard_range(inner, unit, expert_process_group(source.ranks)),
        )
        # The layer's expert count, or None if this rank serves every (token, expert) pair.
        self.among = count if self._gathers or len(self.experts) < count else None
        # Global expert id -> local id. Experts held elsewhere map past the last local one, and so does padding's id,
        # -1.
        ids = [self.experts.index(each) if each in self.experts else len(self.experts) for each in range(count + 1)]
        self._local_ids = torch.tensor(ids, dtype=torch.int32, device=source.device)

    def mix(
        self, x: Tensor, chosen: Tensor, weights: Tensor, run: RunExperts, shared: Callable[[], Tensor | None]
    ) -> Tensor:
        """The layer's output for x [T, D]. `shared`, called last, gives this rank's term of any shared expert."""
        if not self._gathers:
            chosen = chosen if self.among is None else self._local_ids[chosen]
            routed = run(x, chosen, weights)
            return self._process_group.all_reduce(
                combine(routed, shared(), None if self.among is None else chosen, len(self.experts))
            )
        chosen, weights, rows = self._gather(chosen, weights, x)
        chosen = self._local_ids[chosen]
        terms = combine(run(rows, chosen, weights), None, chosen, len(self.experts))
        own = self._process_group.reduce_scatter(terms.unflatten(0, (self._process_group.size, -1)))[: len(x)]
        return own if (term := shared()) is None else own + term

    def _gather(self, *parts: Tensor) -> list[Tensor]:
        """Every rank's rows, in one collective. Padding has all bits set, which makes its expert ids -1."""
        as_bytes = [part.view(torch.uint8) for part in parts]
        own = torch.cat(as_bytes, 1)
        gathered = self._process_group.all_gather(
            pad(own, (0, 0, 0, self._process_group.host_max(len(own)) - len(own)), value=0xFF)
        )
        pieces = gathered.flatten(0, 1).split([each.shape[1] for each in as_bytes], 1)
        return [
            piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for piece, part in zip(pieces, parts, strict=True)
        ]
