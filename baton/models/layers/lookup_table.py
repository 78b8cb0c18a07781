"""A table of scaled FP8 rows that may be too large for the device, or for the host's memory too."""

import logging
import mmap
from typing import Literal

import psutil
import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.host_memory import free_host_bytes, host_bytes
from baton.kernels.engram import gather_rows
from baton.kernels.engram.operands import SCALE_BLOCK
from baton.models.base import ModelSource
from baton.models.layers.shared_memory import shared_memory
from baton.models.loading.weights import StoredTable

logger = logging.getLogger(__name__)

Placement = Literal["device", "pinned", "mapped"]
# The largest tables for which `auto` chooses each placement. They are shares of total memory, not of free memory, so
# that a node's workers choose alike.
_DEVICE_SHARE, _HOST_SHARE = 0.05, 0.5
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags

_pinned: dict[tuple[str, str], Tensor] = {}  # CUDA refuses to register a range twice


def table_bytes(rows: int, width: int) -> int:
    return rows * (width + width // SCALE_BLOCK)


def preferred_placement(source: ModelSource, size: int) -> Placement:
    """Where a model's tables, of `size` bytes in all, are to live."""
    if source.settings.lookup_tables != "auto":
        return source.settings.lookup_tables
    can_pin = source.device.type == "cuda" and size <= _HOST_SHARE * host_bytes()
    return "device" if size <= _DEVICE_SHARE * _device_bytes(source.device) else "pinned" if can_pin else "mapped"


def choose_placement(source: ModelSource, size: int) -> Placement:
    """The preferred placement, if the tables fit there."""
    placement = preferred_placement(source, size)
    if source.settings.lookup_tables == "auto":
        logger.info("model.lookup_tables: chose %s for %.3g GB of tables", placement, size / 1e9)
    room, beside = _device_bytes(source.device), ""
    if placement == "pinned":  # what is already shared may be these tables, loaded by another worker
        room = min(host_bytes(), free_host_bytes() + psutil.virtual_memory().shared) - source.host_cache_bytes
        beside = " beside cache.host_gb" if source.host_cache_bytes else ""
    if placement != "mapped" and size > room:
        raise ConfigError(
            f"model.lookup_tables: {placement} needs {size / 1e9:.3g} GB of memory, and there are {room / 1e9:.3g}"
            f"{beside}; mapped serves tables of any size"
        )
    if placement == "pinned" and source.device.type == "cuda":  # the last table is locked after many layers have loaded
        page = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
        _page_lock(page)
        torch.cuda.cudart().cudaHostUnregister(page.data_ptr())
    return placement


class LookupTable:
    def __init__(self, source: ModelSource, name: str, rows: int, width: int, placement: Placement) -> None:
        locate, self._placement = source.weights.locate, placement
        values = locate(f"{name}.weight", (rows, width), torch.float8_e4m3fn, std=64)
        scales = locate(f"{name}.scale", (rows, width // SCALE_BLOCK), torch.float8_e8m0fnu, mean=1 / 64)
        self._values, self._scales = (_place(part, placement, source.device) for part in (values, scales))

    def __call__(self, addresses: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows at addresses [T, columns], side by side.

        A mapped table is read on the host, so it syncs the device.
        """
        values, scales = self._values, self._scales
        if self._placement == "mapped":
            wanted = addresses.flatten().cpu()
            values, scales = (part.index_select(0, wanted).to(addresses.device) for part in (values, scales))
            addresses = torch.arange(len(wanted), device=addresses.device).view(addresses.shape)
        return gather_rows(values.view(torch.float8_e4m3fn), scales, addresses, dtype)


def _place(table: StoredTable, placement: Placement, device: torch.device) -> Tensor:
    if placement == "mapped":
        return table.map_bytes(mmap.MADV_RANDOM)
    if placement == "device":
        return table.map_bytes(mmap.MADV_SEQUENTIAL).to(device, copy=True)
    key = table.identity, device.type
    if key not in _pinned:
        _pinned[key] = _pin(table, device)
    return _pinned[key]


def _pin(table: StoredTable, device: torch.device) -> Tensor:
    def as_table(memory: mmap.mmap) -> Tensor:
        return torch.frombuffer(memory, dtype=torch.uint8).view(table.shape)

    def fill(memory: mmap.mmap) -> None:
        as_table(memory).copy_(table.map_bytes(mmap.MADV_SEQUENTIAL))

    rows, width = table.shape
    shared = as_table(shared_memory(table.identity, rows * width, fill))
    if device.type == "cuda":
        _page_lock(shared)
    return shared


def _page_lock(memory: Tensor) -> None:
    """It stays a CPU tensor. Triton's launcher asks CUDA for the address at which the device sees it."""
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE_AND_MAPPED)
    if int(status):
        raise ConfigError(
            f"model.lookup_tables: CUDA could not page-lock {memory.nbytes:,} bytes "
            f"({runtime.cudaGetErrorString(status)}); mapped needs no locked memory"
        )


def _device_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_bytes()
