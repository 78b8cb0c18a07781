"""Programmatic dependent launch (PDL): a kernel may start while the one before it on the stream is still running."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels import hardware


def supported(device: torch.device) -> bool:
    """Whether the device has PDL. Pass it both as `launch_pdl` and as the kernel's USE_PDL."""
    return hardware.capability(device) >= (9, 0)


@triton.jit
def await_inputs(USE_PDL: tl.constexpr) -> None:
    """Every program calls this before it touches anything but weights."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
