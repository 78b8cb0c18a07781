"""CUDA graphs for steps in which every sequence decodes one token."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from baton.engine.tables import Span, Tables, aligned, token_columns
from baton.models.batch import Batch


def graph_sizes(max_running: int) -> list[int]:
    return sorted(
        {size for size in (1, 2, 4, *range(8, 64, 8), *range(64, max_running, 32)) if size < max_running}
        | {max_running}
    )


class DecodeGraphs:
    """One graph for each of a few batch sizes, sharing a memory pool. Smaller batches are padded."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        tables: Tables,
        max_running: int,
        max_length: int,
        device: torch.device,
    ) -> None:
        self._sizes = graph_sizes(max_running)
        self._columns = torch.zeros((5, aligned(max_running)), dtype=torch.int32, device=device)
        self._counting = torch.arange(max_running + 1, dtype=torch.int32, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

        def run(size: int) -> Tensor:
            columns = self._columns[:, : aligned(size)]
            starts, outputs = self._counting[: size + 1], self._counting[:size]
            return forward(tables.batch_from_columns(columns, size, starts, outputs, 1, max_length))

        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
            run(size)  # compiles, which a capture must not
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                logits = run(size)
            self._graphs[size] = graph, logits

    def replay(self, spans: list[Span]) -> Tensor:
        """Logits, valid until the next replay."""
        columns = torch.from_numpy(token_columns(spans, self._columns.shape[1]))
        self._columns.copy_(columns.pin_memory(), non_blocking=True)
        graph, logits = self._graphs[self._sizes[bisect_left(self._sizes, len(spans))]]
        graph.replay()
        return logits[: len(spans)]
