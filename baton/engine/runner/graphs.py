"""Runs a step's stages, each as a CUDA graph if it was captured at those sizes."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch


@cache
def use_side_stream(device: torch.device) -> None:
    """The default stream cannot be captured, and torch reuses memory only on the stream that allocated it."""
    torch.cuda.synchronize(device)
    torch.cuda.set_stream(torch.cuda.Stream(device))


class Graphs:
    """Stages pass their results through fixed buffers, so graphs and eager launches can all share one pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[tuple[object, ...], torch.cuda.CUDAGraph] = {}
        # What is allocated inside this must be dead or copied out by the next replay.
        self.in_pool: Callable[[], AbstractContextManager[Any]] = nullcontext

    def reserve(self, size: int) -> None:
        """Take the working memory as one piece, which does not fragment as one for each size of step would."""
        pool, _ = _shared_pool(self._device)
        self.in_pool = lambda: torch.cuda.use_mem_pool(pool)
        with self.in_pool():
            torch.empty(size, dtype=torch.uint8, device=self._device)

    def capture(self, stage: Callable[..., object], *sizes: object) -> None:
        self._graphs[stage.__name__, *sizes] = _capture(lambda: stage(*sizes), _shared_pool(self._device)[0])

    def run(self, stage: Callable[..., Any], *sizes: object, **eager_only: object) -> Any:
        """What an eager stage returns lies in the pool, so the next replay may overwrite it."""
        if not eager_only and (graph := self._graphs.get((stage.__name__, *sizes))):
            return graph.replay()
        with self.in_pool():
            return stage(*sizes, **eager_only)


@cache
def _shared_pool(device: torch.device) -> tuple["torch.cuda.MemPool", torch.cuda.CUDAGraph]:
    """With a graph that keeps it open: torch refuses a pool whose graphs have all been freed."""
    pool = torch.cuda.MemPool()
    return pool, _capture(lambda: torch.zeros(1, device=device), pool)


def _capture(work: Callable[[], object], pool: "torch.cuda.MemPool") -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # freeing another graph would end the capture
    try:
        graph.capture_begin(pool.id, capture_error_mode="relaxed")  # type: ignore[arg-type]
        work()
        graph.capture_end()
    finally:
        gc.enable()
    return graph
