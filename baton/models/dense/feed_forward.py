"""The gated SiLU feed-forward."""

from torch import Tensor

from baton.distributed.shards import PLAIN_UNIT, deal
from baton.kernels.gemm.gated_silu import gated_silu
from baton.models.base import ModelSource
from baton.models.dense.linear import Linear


class FeedForward:
    def __init__(self, source: ModelSource, prefix: str, hidden: int, inner: int, *, bias: bool = False) -> None:
        self._process_group = source.ranks.tensor
        own = deal(inner, PLAIN_UNIT, self._process_group)
        parts = dict.fromkeys(("gate_proj", "up_proj"), (inner, own))
        self._gate_up = Linear.load_rows(source, prefix, hidden, parts, bias=bias)
        self._down = Linear.load_columns(source, f"{prefix}.down_proj", hidden, inner, own, bias=bias)

    def own_term(self, hidden: Tensor) -> Tensor:
        return self._down(gated_silu(self._gate_up(hidden)))

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._process_group.all_reduce(self.own_term(hidden))
