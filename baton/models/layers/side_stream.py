"""Runs work beside the current CUDA stream's. A graph captures both."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_FEW_TOKENS = 512


def on_side_stream(name: str, device: torch.device, compute: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `compute`, and returns a function that awaits its result. Keep its inputs alive until then.

    Work of one `name` runs in order. The first kernel after the wait gets no dependent launch.
    """
    if device.type != "cuda":
        return _in_line(compute)
    side = _stream(name, device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = compute()
    done = side.record_event()

    def await_result() -> Result:
        torch.cuda.current_stream().wait_event(done)
        return result

    return await_result


def beside(name: str, x: Tensor, compute: Callable[[], Result]) -> Callable[[], Result]:
    """`on_side_stream` where that pays: in a graph, if x has too few rows to fill the GPU.

    Each stream keeps its own freed buffers. Graphs are captured largest first, so theirs do not pile up.
    """
    pays = x.is_cuda and len(x) <= _FEW_TOKENS and torch.cuda.is_current_stream_capturing()
    return on_side_stream(name, x.device, compute) if pays else _in_line(compute)


def _in_line(compute: Callable[[], Result]) -> Callable[[], Result]:
    result = compute()
    return lambda: result


@functools.cache
def _stream(name: str, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
