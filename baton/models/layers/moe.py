"""The mixture of experts, in any weight format: routed SwiGLUs, and perhaps a shared one that every token visits."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from baton.distributed.sharding_plan import Experts, Rule, swiglu_rules
from baton.distributed.shards import shard_range
from baton.kernels.gemm.activations import Rows, quantise
from baton.kernels.moe.exchange import RoutedTokens
from baton.kernels.moe.routing import combine
from baton.models.base import ModelSource
from baton.models.layers.expert_shard import ExpertShard
from baton.models.layers.feed_forward import FeedForward, inner_width
from baton.models.layers.routers import Router, Routes, SoftmaxRouter
from baton.models.layers.side_stream import on_side_stream
from baton.models.quantization.method import Mlp, RoutedExperts
from baton.models.quantization.unquantized import PlainExperts


class SharedExpert(NamedTuple):
    name: str
    inner: int


class MoE:
    def __init__(
        self, source: ModelSource, prefix: str, router: Router, expert: Mlp, shared: SharedExpert | None = None
    ) -> None:
        self.router, self._process_group = router, source.ranks.all
        self._shard = shard = ExpertShard(source, router.experts, expert.inner, source.quantization.unit(expert.inner))
        self._shared: FeedForward | None = None
        self._has_pieces = False
        self.experts: RoutedExperts
        stored = f"{prefix}.experts", expert, shard.experts, router.experts, shard.inner
        method, plain = source.quantization.of_experts(*stored[:2]), source.quantization.plain
        if shared is None:
            self.experts = method.experts(*stored)
            return

        name, mlp = f"{prefix}.{shared.name}", expert._replace(inner=shared.inner)
        all_plain = method is plain and all(source.quantization.of_matrix(f"{name}.{n}") is plain for n in mlp.names)
        if isinstance(router, SoftmaxRouter) and router.gates_shared and all_plain and shard.among is None:
            # Cut to the routed experts' size, the shared expert runs among them and needs no launches of its own.
            own = shard_range(mlp.inner, source.quantization.unit(mlp.inner), self._process_group)
            pieces = -(-len(own) // len(shard.inner))
            stacks = plain.read_experts(*stored, spare=pieces)
            plain.add_pieces(stacks, len(shard.experts), name, mlp, own)
            self.router, self.experts, self._has_pieces = router.visiting(pieces), PlainExperts(stacks), True
        else:
            self.experts, self._shared = method.experts(*stored), FeedForward(source, name, mlp)

    def route(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> Routes:
        return self.router(x, in_image, ids)

    def __call__(
        self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None, *, rows: Tensor | None = None
    ) -> Tensor:
        """[T, hidden] -> [T, hidden]. Some routers need bool `in_image` [T], or the tokens' `ids`.

        With the batch's `rows`, padding is not sent to other ranks' experts.
        """
        experts, shared = self.experts, self._shared
        rounded = functools.cache(lambda: quantise(x))
        await_shared: Callable[[], Tensor] | None = None
        if shared and experts.overlaps_shared_expert:
            if experts.takes_rounded_rows:
                rounded()  # quantise before forking the side stream, because both streams read the result
            for_shared = rounded() if shared.takes_rounded_rows else Rows.unrounded(x)
            # Routing is a chain of small kernels. The shared expert keeps memory busy meanwhile.
            await_shared = on_side_stream("shared expert", x.device, lambda: shared.partial_output_of_rows(for_shared))
        routes = self.route(x, in_image, ids)
        for_routed = rounded() if experts.takes_rounded_rows else Rows.unrounded(x)
        tokens = RoutedTokens(for_routed, routes.chosen, routes.weights)

        def shared_term() -> Tensor | None:
            if shared is None:
                return None
            term = await_shared() if await_shared else shared.partial_output(x)
            return term if routes.shared_logits is None else term.mul_(routes.shared_logits.sigmoid())

        if self._has_pieces:
            return self._process_group.all_reduce(combine(experts(*tokens, None), None))
        return self._shard.mix(tokens, rows, experts, shared_term)


def routed_expert_rules(source: ModelSource, experts: Experts, size: int) -> list[Rule]:
    """For experts of `moe_intermediate_size`, whether each has its own tensors or they are stacked."""
    inner = inner_width(source, "moe_intermediate_size", size, routed=True)
    return [
        Rule(r".+\.experts\.gate_up_proj", (experts, inner)),
        Rule(r".+\.experts\.down_proj", (experts, None, inner)),
        *swiglu_rules(r".+\.experts\.\d+", inner, experts),
    ]
