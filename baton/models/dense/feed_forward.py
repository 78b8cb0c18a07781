"""The gated SiLU feed-forward."""

from torch import Tensor

from baton.kernels.gated_silu import gated_silu
from baton.models.base import ModelSource
from baton.models.dense.linear import Linear


class FeedForward:
    def __init__(self, source: ModelSource, prefix: str, hidden: int, inner: int, *, bias: bool = False) -> None:
        self._gate_up = Linear.load(source, prefix, hidden, {"gate_proj": inner, "up_proj": inner}, bias=bias)
        self._down = Linear.load(source, prefix, inner, {"down_proj": hidden}, bias=bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(gated_silu(self._gate_up(hidden)))
