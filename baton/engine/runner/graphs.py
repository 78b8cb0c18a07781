"""CUDA graphs for decode steps and for steps with short prompts. All share one pool of memory."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.runner.short_prompts import Shape
from baton.engine.runner.step import Span
from baton.engine.runner.tables import COLUMNS, aligned, token_columns
from baton.engine.sampling.sampler import Outputs
from baton.models.registry import LoadedModel

Run = Callable[[Tensor], Outputs]  # from a step's inputs, flat and int32


def graph_sizes(max_running: int) -> list[int]:
    return sorted(
        {size for size in (1, 2, 4, *range(8, 64, 8), *range(64, max_running, 32)) if size < max_running}
        | {max_running}
    )


class Graphs:
    """Capture only what has been rehearsed. A replay's outputs are valid until the next; padding comes last in them."""

    def __init__(self, loaded: LoadedModel, max_running: int) -> None:
        self.holds_decodes = False  # a prefill worker's do not, though a request that has moved may end in one
        self._sizes = graph_sizes(max_running)
        self._logits = torch.empty((max_running * (1 + loaded.drafts), loaded.model.vocab_size), device=loaded.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Tensor, Outputs]] = {}

    def capture_prompts(self, run: Callable[[Shape, Tensor], Outputs], shapes: list[Shape]) -> None:
        for shape in reversed(shapes):  # largest first, so that the others fit in its memory
            self._capture(shape, partial(run, shape), sum(shape.sections()))

    def capture_decodes(self, run: Callable[[int, int, Tensor], Outputs], widths: list[int]) -> None:
        """One for each draft width and each of a few batch sizes."""
        self.holds_decodes = bool(widths)
        for width in reversed(widths):
            for size in reversed(self._sizes):
                self._capture((size, width), partial(run, size, width), COLUMNS * aligned(size))

    def replay_decode(self, spans: list[Span], width: int) -> Outputs:
        size = self._sizes[bisect_left(self._sizes, len(spans))]
        return self.replay((size, width), token_columns(spans, aligned(size)).ravel())

    def replay(self, key: object, inputs: NDArray[np.int32]) -> Outputs:
        graph, buffer, outputs = self._graphs[key]
        buffer.copy_(torch.from_numpy(inputs).pin_memory(), non_blocking=True)
        graph.replay()
        return outputs

    def _capture(self, key: object, run: Run, inputs: int) -> None:
        graph, buffer = torch.cuda.CUDAGraph(), self._logits.new_zeros(inputs, dtype=torch.int32)
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = run(buffer)
            outputs = outputs._replace(logits=self._logits[: len(outputs.logits)].copy_(outputs.logits))
        self._graphs[key] = graph, buffer, outputs
