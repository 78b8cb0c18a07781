"""The gated SiLU feed-forward."""

from torch import Tensor

from baton.kernels.gated_silu import gated_silu
from baton.models.base import ModelSource
from baton.models.dense.linear import Linear
from baton.models.shards import PLAIN_UNIT, deal


class FeedForward:
    def __init__(self, source: ModelSource, prefix: str, hidden: int, inner: int, *, bias: bool = False) -> None:
        self._team = source.ranks.tensor
        own = deal(inner, PLAIN_UNIT, self._team)
        parts = dict.fromkeys(("gate_proj", "up_proj"), (inner, own))
        self._gate_up = Linear.load_rows(source, prefix, hidden, parts, bias=bias)
        self._down = Linear.load_columns(source, f"{prefix}.down_proj", hidden, inner, own, bias=bias)

    def own_term(self, hidden: Tensor) -> Tensor:
        return self._down(gated_silu(self._gate_up(hidden)))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._team.sum(self.own_term(hidden))
