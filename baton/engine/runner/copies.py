"""Copies between host and device that never wait for the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Triton compiles a kernel anew for each alignment of its pointers.
_ALIGNMENT = 16


def upload(device: torch.device, *arrays: NDArray) -> list[Tensor]:
    """Send several arrays in one copy."""
    offsets = np.cumsum([0] + [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays]).tolist()
    host = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    host_bytes = host.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        host_bytes[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    sent = host.to(device, non_blocking=True)
    return [
        sent[offset : offset + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, offset in zip(arrays, offsets, strict=False)
    ]


def upload_into(buffer: Tensor, array: NDArray) -> None:
    host = torch.from_numpy(array)
    buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)


class Download:
    """Tensors on their way to the host, behind the work already queued on the current stream.

    One that is on the host is not copied, so that work may still write to it.
    """

    def __init__(self, device: torch.device, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def result(self) -> list[Any]:
        if self._event is not None:
            self._event.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
