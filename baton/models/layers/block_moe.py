"""SwiGLU layers whose matrices are unquantised or FP8 with float32 scales: a dense one, and a mixture of experts."""

from typing import NamedTuple

from torch import Tensor

from baton.kernels.activations import swiglu
from baton.kernels.block_products import block_moe
from baton.kernels.moe_routing import Gate, combine, route
from baton.models.base import ModelSource
from baton.models.layers.storage import Storage, load_linear, read_stack


class SwigluForm(NamedTuple):
    storage: Storage
    names: tuple[str, str, str]  # of the gate, up and down matrices
    hidden: int
    inner: int
    limit: float

    def up_parts(self, prefix: str) -> dict[str, int]:
        return {f"{prefix}.{name}": self.inner for name in self.names[:2]}

    def down_parts(self, prefix: str) -> dict[str, int]:
        return {f"{prefix}.{self.names[2]}": self.hidden}


class Swiglu:
    def __init__(self, source: ModelSource, prefix: str, form: SwigluForm) -> None:
        self._up = load_linear(source, form.storage, form.up_parts(prefix), form.hidden)
        self._down = load_linear(source, form.storage, form.down_parts(prefix), form.inner)
        self._limit = form.limit

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(swiglu(self._up(x), self._limit, rounded=False).values)


class BlockMoE:
    def __init__(self, source: ModelSource, prefix: str, form: SwigluForm, gate: Gate) -> None:
        experts = [f"{prefix}.experts.{expert}" for expert in range(len(gate.weight))]
        self._gate, self._limit = gate, form.limit
        self._up = read_stack(source, form.storage, [form.up_parts(each) for each in experts], form.hidden)
        self._down = read_stack(source, form.storage, [form.down_parts(each) for each in experts], form.inner)
        self._shared = Swiglu(source, f"{prefix}.shared_experts", form)

    def __call__(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
        routed = block_moe(x, *route(x, self._gate, in_image, ids), self._up, self._down, self._limit)
        return combine(routed, self._shared(x))
