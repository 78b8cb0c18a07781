"""The two things that transfers need of CUDA's driver, and that torch does not offer."""

import ctypes
import functools
import weakref

import torch
from torch import Tensor

from baton.errors import ConfigError

_DMA_BUF_SUPPORTED = 124  # a CUdevice_attribute


def shareable_bytes(size: int, device: torch.device) -> Tensor:
    """Memory that other processes can read at full speed.

    Under some settings, such as `expandable_segments`, torch's allocator gives memory without CUDA IPC. UCX then says
    nothing, and reads it hundreds of times more slowly.
    """
    if device.type != "cuda":
        try:
            return torch.empty(size, dtype=torch.uint8)
        except RuntimeError as error:
            raise ConfigError(
                f"the host has no {size / 1e6:.0f} MB for staging: lower transfer.staging_parcels"
            ) from error
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # which makes the device's context this thread's
        return torch.as_tensor(_Allocation(size), device=device)


def has_dma_buf(device: torch.device) -> bool:
    answer = ctypes.c_int()
    return not _driver().cuDeviceGetAttribute(ctypes.byref(answer), _DMA_BUF_SUPPORTED, device.index) and bool(answer)


class _Allocation:
    def __init__(self, size: int) -> None:
        address = ctypes.c_uint64()
        if status := _driver().cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)):
            raise ConfigError(
                f"the GPU has no {size / 1e6:.0f} MB for staging (CUDA error {status}): "
                "lower transfer.staging_parcels or memory_fraction"
            )
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address.value, False),
            "version": 2,
        }
        weakref.finalize(self, _driver().cuMemFree_v2, address).atexit = False


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
