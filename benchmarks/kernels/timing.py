"""Times GPU work as a CUDA graph, with a cold L2 cache."""

import statistics
from collections.abc import Callable

import torch

_FLUSH_BYTES = 256 << 20  # several times any L2


def time_us(*calls: Callable[[], object], replays: int = 15) -> float:
    """Median microseconds a call.

    All the calls go into one graph. A replay costs a few microseconds by itself, so time a short operation by passing
    several calls, each on its own copy of whatever should not be found in L2.
    """
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    milliseconds = []
    for _ in range(replays + 1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Reading leaves no dirty lines to write back, and keeps the GPU busy while the host launches the graph.
        flush.sum()
        flush.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(start.elapsed_time(end))
    return statistics.median(milliseconds[1:]) * 1e3 / len(calls)


def read_bandwidth() -> float:
    """Bytes a second, summing 1 GiB."""
    values = torch.zeros(1 << 28, device="cuda")
    return values.nbytes / time_us(values.sum) * 1e6
