"""CUDA graphs for steps in which every sequence decodes."""

from bisect import bisect_left

import torch

from baton.engine.decoding import DecodeStep
from baton.engine.sampler import Outputs
from baton.engine.step import Span
from baton.engine.tables import COLUMNS, aligned, token_columns
from baton.models.registry import LoadedModel


def graph_sizes(max_running: int) -> list[int]:
    return sorted(
        {size for size in (1, 2, 4, *range(8, 64, 8), *range(64, max_running, 32)) if size < max_running}
        | {max_running}
    )


class DecodeGraphs:
    """A graph for each draft width and each of a few batch sizes, sharing memory. Smaller batches are padded."""

    def __init__(self, step: DecodeStep, loaded: LoadedModel, max_running: int, widths: list[int]) -> None:
        self._sizes = graph_sizes(max_running)
        self._columns = torch.zeros((COLUMNS, aligned(max_running)), dtype=torch.int32, device=loaded.device)
        logits = torch.empty((max_running * (1 + max(widths)), loaded.model.vocab_size), device=loaded.device)
        self._graphs: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Outputs]] = {}

        def run(size: int, width: int) -> Outputs:
            outputs = step(self._columns[:, : aligned(size)], size, width, loaded.max_length)
            return outputs._replace(logits=logits[: len(outputs.logits)].copy_(outputs.logits))

        pool = torch.cuda.graph_pool_handle()
        for width in reversed(widths):
            for size in reversed(self._sizes):  # largest first, so that the others fit in its memory
                run(size, width)  # compiles, which a capture must not
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    outputs = run(size, width)
                self._graphs[size, width] = graph, outputs

    def replay(self, spans: list[Span], width: int) -> Outputs:
        """Valid until the next replay. Padding sequences come last."""
        columns = torch.from_numpy(token_columns(spans, self._columns.shape[1]))
        self._columns.copy_(columns.pin_memory(), non_blocking=True)
        graph, outputs = self._graphs[self._sizes[bisect_left(self._sizes, len(spans))], width]
        graph.replay()
        return outputs
