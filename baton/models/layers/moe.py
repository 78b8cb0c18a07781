"""The mixture of experts, in any weight format: routed SwiGLUs, and perhaps a shared one that every token visits."""

from typing import NamedTuple

from torch import Tensor

from baton.distributed.sharding_plan import Experts, Rule, swiglu_rules
from baton.distributed.shards import shard_range
from baton.kernels.gemm.activations import Input, Rows, quantise
from baton.kernels.moe.exchange import RoutedTokens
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
            self.router, self.experts = router.visiting(pieces), PlainExperts(stacks)
        else:
            self.experts, self._shared = method.experts(*stored), FeedForward(source, name, mlp)

    def route(self, x: Tensor, in_image: Tensor | None = None, ids: Tensor | None = None) -> Routes:
        return self.router(x, in_image, ids, self._shard.numbered)

    def __call__(
        self,
        x: Tensor,
        in_image: Tensor | None = None,
        ids: Tensor | None = None,
        *,
        rows: Tensor | None = None,
        rounded: Rows | None = None,
    ) -> Tensor:
        """[T, hidden] -> [T, hidden]. Some routers need bool `in_image` [T], or the tokens' `ids`.

        With the batch's `rows`, padding is not sent to other ranks' experts. `rounded` is as in `Input`.
        """
        experts, shared, term = self.experts, self._shared, None
        for_routed = Rows.unrounded(x)
        if experts.takes_rounded_rows:
            for_routed = rounded = rounded or quantise(x)

        def dispatch() -> tuple[RoutedTokens, Tensor | None, Tensor | None]:
            chosen, weights, shared_logits = self.route(x, in_image, ids)
            tokens = RoutedTokens(for_routed, chosen, weights)
            return tokens, self._shard.gather(tokens, rows), shared_logits

        if shared is None:
            tokens, gathered, _ = dispatch()
        else:
            # Routing is a chain of small kernels. The shared expert keeps memory busy meanwhile.
            await_dispatch = on_side_stream("routing", x.device, dispatch)
            term = shared.partial_output(Input(x, rounded))
            tokens, gathered, shared_logits = await_dispatch()
            if shared_logits is not None:
                term.mul_(shared_logits.sigmoid())
        return self._shard.mix(tokens, gathered, experts, term)

    def terms(self, x: Tensor, *, rows: Tensor | None = None) -> Tensor:
        """For `add_rms_norm`: [T, visits, hidden], not yet added up, if this rank's experts make all of it."""
        if self._shared or not self._shard.is_whole:
            return self(x, rows=rows)
        chosen, weights, _ = self.route(x)
        inputs = quantise(x) if self.experts.takes_rounded_rows else Rows.unrounded(x)
        return self.experts(inputs, chosen, weights, None)


def routed_expert_rules(source: ModelSource, experts: Experts, size: int) -> list[Rule]:
    """For experts of `moe_intermediate_size`, whether each has its own tensors or they are stacked."""
    inner = inner_width(source, "moe_intermediate_size", size, routed=True)
    return [
        Rule(r".+\.experts\.gate_up_proj(_.+)?", (experts, inner)),
        Rule(r".+\.experts\.down_proj(_.+)?", (experts, None, inner)),
        *swiglu_rules(r".+\.experts\.\d+", inner, experts),
    ]
