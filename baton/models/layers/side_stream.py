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
        return in_line(compute)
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
    """`on_side_stream`, if x has few rows. Many fill the GPU anyway, and each stream keeps its own freed buffers."""
    return on_side_stream(name, x.device, compute) if len(x) <= _FEW_TOKENS else in_line(compute)


def in_line(compute: Callable[[], Result]) -> Callable[[], Result]:
    result = compute()
    return lambda: result


@functools.cache
def _stream(name: str, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
