"""The SwiGLU feed-forward layer, dense or as a shared expert."""

from torch import Tensor

from baton.distributed.sharding_plan import Inner, Rule, swiglu_rules
from baton.distributed.shards import shard_range
from baton.kernels.gemm.activations import Input
from baton.models.base import ModelSource
from baton.models.layers.linear import Linear, Part
from baton.models.quantization.method import Mlp


class FeedForward:
    def __init__(self, source: ModelSource, prefix: str, mlp: Mlp, *, bias: bool = False) -> None:
        self._process_group, self._limit = source.ranks.tensor, mlp.activation.limit
        own = shard_range(mlp.inner, source.quantization.unit(mlp.inner), self._process_group)
        gate, up, down = (f"{prefix}.{name}" for name in mlp.names)
        both = Linear(source, mlp.hidden, Part(gate, mlp.inner, own), Part(up, mlp.inner, own), bias=bias).product
        gated = both.with_gated_silu() if mlp.limit is None else None
        self._up, self._is_gated = gated or both, gated is not None
        self._down = Linear(source, mlp.inner, Part(down, mlp.hidden), columns=own, bias=bias).product

    def __call__(self, x: Tensor, *, rows: Tensor | None = None) -> Tensor:
        """It takes `rows` so that a layer can call it and `MoE` alike."""
        return self._process_group.all_reduce(self.partial_output(Input(x)))

    terms = __call__  # as in `MoE`

    def partial_output(self, x: Input) -> Tensor:
        """This rank's output, before the all-reduce."""
        up = self._up.of_input(x)
        return self._down(up) if self._is_gated else self._down.of_swiglu(up, self._limit)


def inner_width(source: ModelSource, key: str, size: int, *, routed: bool = False) -> Inner:
    """For a sharding plan: the width that config.json gives under `key`, cut where the weight format allows."""
    return Inner(key, size, source.quantization.unit(size), routed)


def dense_mlp_rules(source: ModelSource, size: int) -> list[Rule]:
    return swiglu_rules(r".+\.mlp", inner_width(source, "intermediate_size", size))
