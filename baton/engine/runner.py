"""Turns plans into device work."""

import torch
from torch import Tensor

from baton.engine.graphs import DecodeGraphs
from baton.engine.plan import Plan
from baton.engine.sampler import Draw, PendingSamples
from baton.engine.tables import Span, Tables
from baton.models.batch import Batch
from baton.models.cache_tensors import CacheTensors
from baton.models.registry import LoadedModel
from baton.sampling import Sampling


class Runner:
    def __init__(self, loaded: LoadedModel, block_counts: dict[str, int], max_running: int) -> None:
        spec = loaded.model.cache_spec
        self._loaded = loaded
        self._max_running = max_running
        self._tables = Tables(spec, max_running, loaded.max_length, loaded.device)
        self._graphs: DecodeGraphs | None = None
        self.cache = CacheTensors(spec, block_counts, loaded.device)

    @torch.no_grad()
    def capture_graphs(self) -> None:
        loaded = self._loaded
        self._graphs = DecodeGraphs(self._forward, self._tables, self._max_running, loaded.max_length, loaded.device)

    @torch.no_grad()
    def launch(self, plan: Plan) -> PendingSamples:
        """Queue one step, without waiting for the device."""
        self._tables.add_blocks(plan.new_blocks)
        spans = [Span.of(chunk) for chunk in plan.chunks]
        if self._graphs and plan.is_decode:
            logits = self._graphs.replay(spans)
        else:
            logits = self._forward(self._tables.batch(spans))
        draws = [
            Draw(chunk.sequence.sampling, chunk.sequence.row, chunk.start + len(chunk.tokens))
            for chunk in plan.chunks
            if chunk.samples
        ]
        return PendingSamples(logits, draws, self._tables.last_tokens)

    @torch.no_grad()
    def rehearse(self, sequences: int, tokens_each: int, context: int) -> None:
        """Run a step of this shape on the scratch block, to compile its kernels and reach its peak memory."""
        spans = [Span(row=0, start=context - tokens_each, tokens=[0] * tokens_each)] * sequences
        costliest = Sampling(max_tokens=1, temperature=1, top_p=0.9, top_logprobs=1)
        logits = self._forward(self._tables.batch(spans))
        PendingSamples(logits, [Draw(costliest, 0, context)] * sequences, self._tables.last_tokens).result()

    def _forward(self, batch: Batch) -> Tensor:
        return self._loaded.model.forward(batch, self.cache)
