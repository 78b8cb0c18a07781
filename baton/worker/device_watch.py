"""Notices what a serving worker's GPU does that start-up should have foreseen."""

import logging
import time

import torch
import triton

logger = logging.getLogger(__name__)
_INTERVAL_S = 1


class DeviceWatch:
    def __init__(self, resident_bytes: int) -> None:
        """`resident_bytes` are those of weights and cache."""
        self.late_kernels = 0  # compiled or loaded while a request waited
        self._resident_bytes = resident_bytes
        self._working_bytes, self._due = 0, 0.0
        triton.knobs.runtime.kernel_load_start_hook.add(self._on_load)

    def working_bytes(self) -> int:
        """The most that torch has held besides: activations, staging, graphs and slack."""
        if torch.cuda.is_initialized() and (now := time.monotonic()) > self._due:
            self._due = now + _INTERVAL_S
            self._working_bytes = max(0, torch.cuda.max_memory_reserved() - self._resident_bytes)
        return self._working_bytes

    def _on_load(self, module: object, function: object, name: str, *_: object) -> None:
        self.late_kernels += 1
        logger.warning("a request waited for the kernel %s, which start-up did not warm up", name)
