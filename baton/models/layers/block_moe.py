"""SwiGLU layers whose matrices are unquantised or FP8 with float32 scales: a dense one, and a mixture of experts."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from baton.distributed.shards import deal
from baton.kernels.gemm.activations import swiglu
from baton.kernels.gemm.block_fp8 import block_moe
from baton.kernels.moe.routing import Gate, route
from baton.models.base import ModelSource
from baton.models.layers.expert_share import ExpertShare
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
        self._process_group, self._limit = source.ranks.tensor, form.limit
        own = deal(form.inner, form.storage.unit(form.inner), self._process_group)
        self._up = load_linear(source, form.storage, form.up_parts(prefix), form.hidden, rows=own)
        self._down = load_linear(source, form.storage, form.down_parts(prefix), form.inner, columns=own)

    def own_term(self, x: Tensor) -> Tensor:
        return self._down(swiglu(self._up(x), self._limit, rounded=False).values)

    def __call__(self, x: Tensor) -> Tensor:
        return self._process_group.all_reduce(self.own_term(x))


class BlockMoE:
    def __init__(self, source: ModelSource, prefix: str, form: SwigluForm, gate: Gate) -> None:
        self._gate, storage = gate, form.storage
        self._share = share = ExpertShare(source, len(gate.weight), form.inner, storage.unit(form.inner))
        names = [f"{prefix}.experts.{expert}" for expert in share.experts]
        up = read_stack(source, storage, [form.up_parts(each) for each in names], form.hidden, rows=share.inner)
        down = read_stack(source, storage, [form.down_parts(each) for each in names], form.inner, columns=share.inner)
        self._run = partial(block_moe, up=up, down=down, limit=form.limit, among=share.among)
        self._shared = Swiglu(source, f"{prefix}.shared_experts", form)

    def __call__(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> Tensor:
        return self._share.mix(x, *route(x, self._gate, in_image, ids), self._run, partial(self._shared.own_term, x))
