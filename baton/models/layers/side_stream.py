"""Runs work beside the current CUDA stream's. A graph captures both."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def on_side_stream(name: str, device: torch.device, compute: Callable[[], Result]) -> Callable[[], Result]:
    """Starts `compute`, and returns a function that awaits its result. Keep its inputs alive until then.

    Work of one `name` runs in order. The first kernel after the wait gets no dependent launch.
    """
    if device.type != "cuda":
        result = compute()
        return lambda: result
    side = _stream(name, device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = compute()
    done = side.record_event()

    def await_result() -> Result:
        torch.cuda.current_stream().wait_event(done)
        return result

    return await_result


@functools.cache
def _stream(name: str, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
